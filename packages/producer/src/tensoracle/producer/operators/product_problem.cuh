// What both variants of a product share: its sizes, and what happens before and after the sums.
//
// A thread holds sums of two rows in each 16, as mma.sync and wgmma lay them out. The weights' rows are
// ordered so that, of each 32 columns, a thread's eight are neighbours in the result. So it stores 16 bytes
// at a time.
#pragma once

#include "pieces.cuh"

constexpr int kThreads = 384, kStep = 64, kPhases = UPSAMPLES ? 4 : 1;

// Sizes along the width, the height and the depth.
struct Extent {
  int x, y, z;
};

// One row of the result: a token or a pixel.
struct Row {
  long long index;  // negative if there is no such row
  int image;
};

struct Problem {
  Half* y;
  const Half *x, *weights, *addend;
  const float* bias;
  int batch, channels, columns;  // the columns are those of the result
  Extent from, to, taps, strides, pads;
  float slope, bend, twist;

  __device__ int channel_steps() const { return (channels + kStep - 1) / kStep; }
  __device__ int steps() const { return channel_steps() * taps.x * taps.y * taps.z; }
  __device__ int column_tiles() const { return ((GATED ? 2 : 1) * columns + COLUMNS - 1) / COLUMNS; }

  // With UPSAMPLES, the result is twice as wide and high as `to`, and `phase` says which of four pixels is
  // meant.
  __device__ Row row(int image, Extent at, int phase) const {
    constexpr int kScale = UPSAMPLES ? 2 : 1;
    if (image >= batch || at.x >= to.x || at.y >= to.y || at.z >= to.z) return {-1, 0};
    const long long line = ((1ll * image * to.z + at.z) * to.y + at.y) * kScale + phase / 2;
    return {(line * to.x + at.x) * kScale + phase % 2, image};
  }

  // The pixel of x that the first tap reads.
  __device__ Extent corner(Extent at, int phase) const {
    return {at.x * strides.x - pads.x + phase % 2, at.y * strides.y - pads.y + phase / 2,
            at.z * strides.z - pads.z};
  }
};

// Of 32 columns, this thread's i-th in its row r is sums[place_of(r, i)].
__device__ constexpr int place_of(int r, int i) { return 4 * (i / 2) + 2 * r + i % 2; }

// This thread's pieces of the addend, for sums of kCount.
template <int kCount>
struct Addends {
  uint4 pieces[kCount / 16][2];

  // `first` is the first of the sums' columns.
  __device__ void load(const Problem& p, const Row (&rows)[2], int first) {
#pragma unroll
    for (int i = 0; i < (ADDEND ? kCount / 8 : 0); ++i) {
      // Where there is no result, any number will do, and a branch would keep the loads apart.
      const long long row = ADDEND == 2 ? rows[i % 2].image : max(rows[i % 2].index, 0ll);
      const int column = min(first + i / 2 * 32 + 8 * int(threadIdx.x % 4), p.columns - 8);
      uint4& to = pieces[i / 2][i % 2];
      asm volatile("ld.global.nc.v4.b32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w)
                   : "l"(p.addend + row * p.columns + column));
    }
  }

  __device__ void add_to(float (&sums)[kCount]) const {
#pragma unroll
    for (int piece = 0; piece < (ADDEND ? kCount / 8 : 0); ++piece) {
      float added[8];
      unpack_eight(added, pieces[piece / 2][piece % 2]);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[piece / 2 * 16 + place_of(piece % 2, i)] += added[i];
    }
  }
};

// The sums start as the bias.
template <int kCount>
__device__ inline void start_sums(float (&sums)[kCount], const Problem& p, int first) {
#pragma unroll
  for (int group = 0; group < kCount / 16; ++group) {
    const float4* const given =
        reinterpret_cast<const float4*>(p.bias + first) + 8 * group + 2 * (threadIdx.x % 4);
    const float4 low = __ldg(given), high = __ldg(given + 1);
    const float bias[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < 16; ++i) sums[16 * group + place_of(i / 8, i % 8)] = bias[i % 8];
  }
}

__device__ inline float activate(float x, const Problem& p) {
  if constexpr (ACTIVATION == 1) {
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
  } else if constexpr (ACTIVATION == 2) {
    // Further out the polynomial might turn back, and a GELU's sigmoid is 0 or 1 there already.
    const float square = fminf(x * x, 49);
    x *= sigmoid_of_bits(x * (p.slope + square * (p.bend + square * p.twist)));
  }
  return x;
}

// With GATED, 32 columns of gates are followed by the 32 that they weigh.
template <int kCount>
__device__ inline void store_sums(const float (&sums)[kCount], const Problem& p, const Row (&rows)[2],
                                  int first) {
  constexpr int kParts = GATED ? 2 : 1;
#pragma unroll
  for (int group = 0; group < kCount / 16 / kParts; ++group) {
    const int column = first / kParts + 32 * group + 8 * (threadIdx.x % 4);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float results[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int place = 16 * kParts * group + place_of(r, i);
        results[i] = activate(sums[place], p);
        if constexpr (GATED) results[i] *= sums[place + 16];
      }
      // A branch would keep the compiler from interleaving the activations of several rows.
      const uint4 piece = pack_eight(results);
      asm volatile(
          "{ .reg .pred inside; setp.ne.b32 inside, %5, 0; @inside st.global.v4.b32 [%0], {%1, %2, %3, %4}; }"
          :
          : "l"(p.y + rows[r].index * p.columns + column), "r"(piece.x), "r"(piece.y), "r"(piece.z),
            "r"(piece.w), "r"(int{rows[r].index >= 0 && column < p.columns}));
    }
  }
}
