// A group norm of images with the channels last, in two launches. Sums are in fp32, and always in the same order.
//
// Each block has a part of one image's pixels. A thread keeps to eight channels, and takes every `lines`-th pixel.
#include "pieces.cuh"

constexpr int kThreads = 1024, kAtOnce = 4;

struct Share {
  int pieces, lines, line, piece, image, part;
  long long first, end;  // of the block's pixels, in the whole batch

  __device__ Share(int pixels, int channels, int parts) : pieces(channels / 8), lines(kThreads / pieces) {
    line = threadIdx.x / pieces;
    piece = threadIdx.x % pieces;
    image = blockIdx.x / parts;
    part = blockIdx.x % parts;
    first = 1ll * image * pixels + 1ll * pixels * part / parts;
    end = line < lines ? 1ll * image * pixels + 1ll * pixels * (part + 1) / parts : first;
  }

  // Calls `use(index, values)` with each of this thread's pieces.
  template <bool kBackwards, typename Use>
  __device__ void for_pieces(const uint4* x, Use use) const {
    const int count = end - first;
    const auto index = [&](int pixel) { return (kBackwards ? end - 1 - pixel : first + pixel) * pieces + piece; };
    for (int pixel = line; pixel < count; pixel += kAtOnce * lines) {
      uint4 loaded[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) loaded[i] = __ldg(x + index(min(pixel + i * lines, count - 1)));
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        float values[8];
        unpack_eight(values, loaded[i]);
        if (pixel + i * lines < count) use(index(pixel + i * lines), values);
      }
    }
  }
};

// The sums are of the differences from one of the group's numbers, so that a large mean costs them no digits.
__device__ inline float pivot_of(const uint4* x, int image, int pixels, int channels, int first_channel) {
  return widen(__ldg(reinterpret_cast<const Half*>(x) + (1ll * image * pixels + pixels / 2) * channels + first_channel));
}

__device__ inline float2 sum_of_warp(float2 own) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    own = {own.x + __shfl_xor_sync(~0u, own.x, distance), own.y + __shfl_xor_sync(~0u, own.y, distance)};
  return own;
}

// `sums` is [batch, groups, parts]: the sum and the sum of squares.
extern "C" __global__ void __launch_bounds__(kThreads)
    group_sums(float2* sums, const uint4* x, int pixels, int channels, int groups, int parts) {
  extern __shared__ float2 by_thread[];  // [8, kThreads + 1], so that neither writing nor reading has conflicts
  const Share share(pixels, channels, parts);
  const int width = channels / groups;
  float pivots[8];
  float2 own[8] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i)
    pivots[i] = pivot_of(x, share.image, pixels, channels, (8 * share.piece + i) / width * width);
  share.for_pieces<false>(x, [&](long long, const float (&values)[8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float difference = values[i] - pivots[i];
      own[i] = {own[i].x + difference, own[i].y + difference * difference};
    }
  });
#pragma unroll
  for (int i = 0; i < 8; ++i) by_thread[i * (kThreads + 1) + threadIdx.x] = own[i];
  __syncthreads();
  for (int group = threadIdx.x / 32; group < groups; group += kThreads / 32) {
    float2 total = {};
    for (int i = threadIdx.x % 32; i < width * share.lines; i += 32) {
      const int channel = group * width + i % width;
      const float2 one = by_thread[channel % 8 * (kThreads + 1) + i / width * share.pieces + channel / 8];
      total = {total.x + one.x, total.y + one.y};
    }
    total = sum_of_warp(total);
    if (threadIdx.x % 32 == 0) sums[(1ll * share.image * groups + group) * parts + share.part] = total;
  }
}

// With a `slope` other than 0, the result is y * sigmoid(slope * y).
extern "C" __global__ void __launch_bounds__(kThreads)
    group_norm(uint4* y, const uint4* x, const float2* sums, const uint4* gain, const uint4* shift, float epsilon,
               float slope, int pixels, int channels, int groups, int parts) {
  extern __shared__ float2 by_group[];  // the mean and the inverse deviation
  const Share share(pixels, channels, parts);
  const int width = channels / groups;
  float gains[8], shifts[8];
  unpack_eight(gains, __ldg(gain + share.piece));
  unpack_eight(shifts, __ldg(shift + share.piece));
  for (int group = threadIdx.x / 32; group < groups; group += kThreads / 32) {
    const float pivot = pivot_of(x, share.image, pixels, channels, group * width), count = 1.f * pixels * width;
    float2 total = {};
#pragma unroll 5
    for (int part = threadIdx.x % 32; part < parts; part += 32) {
      const float2 one = __ldg(sums + (1ll * share.image * groups + group) * parts + part);
      total = {total.x + one.x, total.y + one.y};
    }
    total = sum_of_warp(total);
    const float mean = total.x / count, variance = fmaxf(total.y / count - mean * mean, 0);
    if (threadIdx.x % 32 == 0) by_group[group] = {pivot + mean, rsqrtf(variance + epsilon)};
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float2 own = by_group[(8 * share.piece + i) / width];
    gains[i] *= own.y;
    shifts[i] -= own.x * gains[i];
  }
  // Backwards, since the L2 cache has the pixels that were summed last.
  share.for_pieces<true>(x, [&](long long index, float (&values)[8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] = values[i] * gains[i] + shifts[i];
      if (slope != 0) values[i] *= sigmoid_of_bits(values[i] * (slope * kLog2E));
    }
    y[index] = pack_eight(values);
  });
}
