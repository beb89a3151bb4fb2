// What the two attention kernels share: their arguments, the order of the work, and the online softmax.
//
// A *block of queries* has kRows of them, and a *tile* has TILE keys. One *job* is one head's block of
// queries.
#pragma once

#include "heads.cuh"

constexpr int kRows = 64 * GROUPS, kThreads = 128 * (GROUPS + 1);

__device__ inline float minus_infinity() { return __uint_as_float(0xff800000); }

// What becomes of a score that the mask hides.
enum Hiding {
  kMinusInfinity,
  kLowest,  // so a query that sees no key weighs them all alike
  kBiasAlone
};

// What a row of minus infinities gives.
enum Blind { kZeros, kNan, kZerosForNanToo };

struct Problem {
  Half* y;
  Operand q, k, v;
  int batch, heads, key_heads, queries, keys, width;
  float scale;
  int heads_together;
  const Half *q_extra, *k_extra;
  int extra;
  const Half* bias;
  int bias_batch, bias_heads, bias_rows, bias_columns;
  const unsigned* bits;  // as attention_mask.cu writes them
  const int* lists;
  int mask_batch, mask_heads, mask_rows;
  int hiding;
  int blind;

  __device__ float hidden_score() const { return hiding == kLowest ? -0x1p100f : minus_infinity(); }
  __device__ int blocks() const { return (queries + kRows - 1) / kRows; }
  __device__ int tiles() const { return (keys + TILE - 1) / TILE; }
};

// A block of threads stays on its multiprocessor, and takes one job after another.
__device__ inline int worker_count() {
  unsigned multiprocessors;
  asm("mov.u32 %0, %%nsmid;" : "=r"(multiprocessors));
  return min(gridDim.x, multiprocessors);
}

struct Job {
  int batch, head, block;

  // This worker's job in that round. Under a causal mask the last queries take longest. So the jobs of
  // `heads_together` heads are sorted by their block, down and up in turn, and every other round is dealt
  // backwards: each worker's long jobs are then paired with short ones.
  __device__ bool find(const Problem& p, int round) {
    const unsigned workers = worker_count(), blocks = p.blocks(), all_heads = p.batch * p.heads;
    const unsigned number = round * workers + (round % 2 ? workers - 1 - blockIdx.x : blockIdx.x);
    if (number >= all_heads * blocks) return false;
    const unsigned first = number / (p.heads_together * blocks) * p.heads_together;
    const unsigned together = min(p.heads_together, all_heads - first), rest = number - first * blocks;
    const unsigned of_all = first + rest % together;
    batch = of_all / p.heads;
    head = of_all % p.heads;
    const bool rises = (all_heads - 1 - first) / p.heads_together % 2;
    block = rises ? rest / together : blocks - 1 - rest / together;
    return true;
  }

  __device__ int key_head(const Problem& p) const { return head / (p.heads / p.key_heads); }
  __device__ int mask(const Problem& p) const {
    return batch % p.mask_batch * p.mask_heads + head % p.mask_heads;
  }

  // The number of tiles to visit, and then each one's number times two, plus one if it hides a key.
  __device__ const int* list(const Problem& p) const {
    const long long number = p.mask_rows > 1 ? mask(p) * p.blocks() + block : mask(p);
    return p.lists + number * (p.tiles() + 1);
  }

  // Where the bits of the block's first row are, counted in rows.
  __device__ unsigned first_bits(const Problem& p, int tile) const {
    const unsigned number = mask(p) * p.tiles() + tile;
    return p.mask_rows > 1 ? (number * p.blocks() + block) * kRows : number;
  }
};

// Bit 2 * j + e of a lane's word is for the column 8 * j + 2 * (lane % 4) + e, which that lane holds.
__device__ inline uint2 load_bits(const Problem& p, unsigned first, int row) {
  const unsigned* const words = p.bits + 4ull * first + threadIdx.x % 4;
  const int step = p.mask_rows > 1 ? 4 : 0;
  return {__ldg(words + row * step), __ldg(words + (row + 8) * step)};
}

// Such a word for the first `columns` columns.
__device__ inline unsigned bits_before(int columns) {
  const int own = columns % 8 - 2 * int(threadIdx.x % 4), count = columns / 8 * 2 + min(max(own, 0), 2);
  return count >= 32 ? ~0u : (1u << count) - 1;
}

template <int kCount>
__device__ inline void hide(float (&scores)[kCount], uint2 visible, float hidden_score) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (!((i & 2 ? visible.y : visible.x) & 1u << (i / 4 * 2 + i % 2))) scores[i] = hidden_score;
  }
}

__device__ inline float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

// Of a lane's two rows, over the keys so far.
struct Softmax {
  float most[2], total[2];  // the total is that of this lane's columns

  __device__ void reset() {
    // It is finite, so that a row of minus infinities gives zeros. With no bias, it is a power of two, as a
    // finite hidden_score is, so that its product with the scale is exact.
    most[0] = most[1] = BIAS ? -3.402823466e38f : -0x1p101f;
    total[0] = total[1] = 0;
  }

  // Turns scores into weights, and gives what the sums so far must be multiplied by. With a bias, the scores
  // have been scaled, and may be so large that only their difference can be multiplied.
  template <int kCount>
  __device__ float2 weigh(float (&scores)[kCount], float scale) {
    const float factor = 1.4426950409f * (BIAS ? 1 : scale);
    float shrink[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float even = fmaxf(most[r], scores[2 * r]), odd = scores[2 * r + 1];
#pragma unroll
      for (int i = 4 + 2 * r; i < kCount; i += 4) {
        even = fmaxf(even, scores[i]);
        odd = fmaxf(odd, scores[i + 1]);
      }
      float top = fmaxf(even, odd);
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
      top = fmaxf(top, __shfl_xor_sync(~0u, top, 2));
      shrink[r] =
          power_of_two(BIAS ? (most[r] - top) * factor : __fmul_rn(most[r], factor) - __fmul_rn(top, factor));
      most[r] = top;
    }
    float sums[4] = {total[0] * shrink[0], 0, total[1] * shrink[1], 0};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float top = most[i / 2 % 2];
      scores[i] = power_of_two(BIAS ? (scores[i] - top) * factor : fmaf(scores[i], factor, -top * factor));
      sums[i % 4] = i == 1 || i == 3 ? scores[i] : sums[i % 4] + scores[i];
    }
    total[0] = sums[0] + sums[1];
    total[1] = sums[2] + sums[3];
    return {shrink[0], shrink[1]};
  }
};

template <int kCount>
__device__ inline void scale_rows(float (&sums)[kCount], float2 factors) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] *= i & 2 ? factors.y : factors.x;
}

// Divides the sums by their rows' totals, of which `own` has this lane's parts.
template <int kCount>
__device__ inline void normalise(float (&sums)[kCount], float2 own, int blind) {
  float totals[2] = {own.x, own.y}, factors[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    totals[r] += __shfl_xor_sync(~0u, totals[r], 1);
    totals[r] += __shfl_xor_sync(~0u, totals[r], 2);
    factors[r] = totals[r] == 0 && blind != kNan ? 0 : __fdividef(1, totals[r]);
  }
  scale_rows(sums, {factors[0], factors[1]});
  if (blind != kZerosForNanToo) return;
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] = totals[i / 2 % 2] > 0 ? sums[i] : 0;
}
