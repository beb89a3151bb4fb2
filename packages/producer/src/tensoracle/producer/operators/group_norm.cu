// A group norm of images with the channels last, in two launches. Sums are in fp32, and always in the same
// order.
//
// A block has `share` pixels of one image. Its threads' x is a piece of eight channels, and their y a pixel.
#include "pieces.cuh"

constexpr int kMostThreads = 512, kAtOnce = 8;

struct Layout {
  int pixels, channels, groups, share;

  __device__ int width() const { return channels / groups; }
  __device__ static int thread() { return threadIdx.y * blockDim.x + threadIdx.x; }
  // Those that are whole.
  __device__ static int warps() { return blockDim.x * blockDim.y / 32; }

  // Calls `use(index, values)` with each of this thread's pieces.
  template <bool kBackwards, typename Use>
  __device__ void for_pieces(const uint4* x, Use use) const {
    const int first = blockIdx.y * share, count = min(share, pixels - first);
    const long long start = (1ll * blockIdx.x * pixels + first) * blockDim.x + threadIdx.x;
    const auto index = [&](int pixel) {
      return start + (kBackwards ? count - 1 - pixel : pixel) * blockDim.x;
    };
#pragma unroll 1
    for (int pixel = threadIdx.y; pixel < count; pixel += kAtOnce * blockDim.y) {
      uint4 loaded[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        if (pixel + i * blockDim.y < count) loaded[i] = __ldg(x + index(pixel + i * blockDim.y));
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (pixel + i * blockDim.y >= count) break;
        float values[8];
        unpack_eight(values, loaded[i]);
        use(index(pixel + i * blockDim.y), values);
      }
    }
  }

  // The sums are of the differences from this pixel, so that a large mean costs them no digits.
  __device__ const uint4* pivots(const uint4* x) const {
    return x + (1ll * blockIdx.x * pixels + pixels / 2) * blockDim.x;
  }
};

// number / divisor for small numbers, in a tenth of the instructions.
__device__ inline int quotient(int number, int divisor) { return __fdividef(number + 0.5f, divisor); }

// Over groups of kLanes lanes.
template <int kLanes>
__device__ inline float2 sum_of_lanes(float2 own) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    own = {own.x + __shfl_xor_sync(~0u, own.x, distance), own.y + __shfl_xor_sync(~0u, own.y, distance)};
  return own;
}

// Calls `use(group, total)` in one thread for each group. The total is that of `term(group, i)`, for i <
// count.
template <typename Term, typename Use>
__device__ inline void sum_by_group(int groups, int count, Term term, Use use) {
  constexpr int kLanes = 8;
  const int thread = Layout::thread(), teams = Layout::warps() * 32 / kLanes;
  if (thread >= teams * kLanes) return;
  for (int first = 0; first < groups; first += teams) {
    const int group = first + thread / kLanes;
    float2 total = {};
#pragma unroll 8
    for (int i = thread % kLanes; i < (group < groups ? count : 0); i += kLanes) {
      const float2 one = term(group, i);
      total = {total.x + one.x, total.y + one.y};
    }
    total = sum_of_lanes<kLanes>(total);
    if (group < groups && thread % kLanes == 0) use(group, total);
  }
}

// `sums` is [batch, groups, blocks of an image]: the sum and the sum of squares. A group's pivot is its first
// channel's.
extern "C" __global__ void __launch_bounds__(kMostThreads)
    group_sums(float2* sums, const uint4* x, int pixels, int channels, int groups, int share) {
  __shared__ float2 by_thread[8][kMostThreads + 1];
  const Layout layout = {pixels, channels, groups, share};
  const int width = layout.width();
  float pivots[8];
  float2 own[8] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i)
    pivots[i] = widen(__ldg(reinterpret_cast<const Half*>(layout.pivots(x)) +
                            quotient(8 * threadIdx.x + i, width) * width));
  layout.for_pieces<false>(x, [&](long long, const float (&values)[8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float difference = values[i] - pivots[i];
      own[i] = {own[i].x + difference, own[i].y + difference * difference};
    }
  });
#pragma unroll
  for (int i = 0; i < 8; ++i) by_thread[i][Layout::thread()] = own[i];
  __syncthreads();
  const auto term = [&](int group, int i) {
    const unsigned line = quotient(i, width), channel = (group - line) * width + i;
    return by_thread[channel % 8][line * blockDim.x + channel / 8];
  };
  sum_by_group(groups, width * blockDim.y, term, [&](int group, float2 total) {
    sums[(1ll * blockIdx.x * groups + group) * gridDim.y + blockIdx.y] = total;
  });
}

// With a `slope` other than 0, the result is y * sigmoid(slope * y).
extern "C" __global__ void __launch_bounds__(kMostThreads)
    group_norm(uint4* y, const uint4* x, const float2* sums, const uint4* gain, const uint4* shift,
               float epsilon, float slope, int pixels, int channels, int groups, int share) {
  __shared__ float2 by_group[8 * kMostThreads];  // the mean and the inverse deviation
  const Layout layout = {pixels, channels, groups, share};
  const int width = layout.width();
  const uint4 own_gains = __ldg(gain + threadIdx.x), own_shifts = __ldg(shift + threadIdx.x);
  const float2* const parts = sums + 1ll * blockIdx.x * groups * gridDim.y;
  const auto term = [&](int group, int i) { return __ldg(parts + group * gridDim.y + i); };
  sum_by_group(groups, gridDim.y, term, [&](int group, float2 total) {
    const float pivot = widen(__ldg(reinterpret_cast<const Half*>(layout.pivots(x)) + group * width));
    const float count = 1.f * pixels * width, mean = total.x / count;
    by_group[group] = {pivot + mean, rsqrtf(fmaxf(total.y / count - mean * mean, 0) + epsilon)};
  });
  __syncthreads();
  float gains[8], shifts[8];
  unpack_eight(gains, own_gains);
  unpack_eight(shifts, own_shifts);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float2 own = by_group[quotient(8 * threadIdx.x + i, width)];
    gains[i] *= own.y;
    shifts[i] -= own.x * gains[i];
  }
  // Backwards, since the L2 cache has the pixels that were summed last.
  layout.for_pieces<true>(x, [&](long long index, float (&values)[8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] = values[i] * gains[i] + shifts[i];
      if (slope != 0) values[i] *= sigmoid_of_bits(values[i] * (slope * kLog2E));
    }
    y[index] = pack_eight(values);
  });
}
