// A depthwise convolution of SIZE x SIZE that keeps an image's size, and with NORM a layer norm of its
// channels. Images are [batch, height, width, CHANNELS], and the weights [SIZE, SIZE, CHANNELS]. Sums are in
// fp32.
//
// A block takes a patch of ROWS x 7 pixels. A thread holds one channel's weights and sums in registers, so
// that each number that it loads serves many products.
#include "halves.cuh"

constexpr int kColumns = 7, kPixels = ROWS * kColumns, kReach = SIZE / 2, kSpan = kColumns + SIZE - 1;
// A whole patch takes seconds to compile, which is worth it only for the GPU that the engine is built on.
constexpr int kRowsAtOnce = __CUDA_ARCH__ == 900 ? ROWS : 1;

struct Patch {
  long long first;  // the index of its first pixel
  int top, left, height, width;

  __device__ long long pixel(int row, int column) const { return first + 1ll * row * width + column; }
  __device__ bool has_row(int row) const { return unsigned(top + row) < height; }
  __device__ bool has_column(int column) const { return unsigned(left + column) < width; }
};

// The pointers below are at the thread's channel. For a row outside the image it loads the nearest, in vain.
// In assembly, each load has its offset as a constant; from C++, the compiler keeps an address for each.
template <int kColumn = 0>
__device__ inline void load_columns(Half (&to)[kSpan], const Half* line, const Patch& patch) {
  asm volatile(
      "{ .reg .pred inside; setp.ne.b32 inside, %2, 0; mov.b16 %0, 0; @inside ld.global.nc.b16 %0, [%1 + "
      "%3]; }"
      : "=h"(to[kColumn])
      : "l"(line), "r"(int{patch.has_column(kColumn - kReach)}), "n"(2 * CHANNELS * kColumn));
  if constexpr (kColumn + 1 < kSpan) load_columns<kColumn + 1>(to, line, patch);
}

__device__ inline void load_row(Half (&to)[kSpan], const Half* x, const Patch& patch, int row) {
  const int nearest = min(max(row, -patch.top), patch.height - 1 - patch.top);
  load_columns(to, x + (patch.first - kReach) * CHANNELS + nearest * patch.width * CHANNELS, patch);
}

// Computes kRowsAtOnce rows of the patch, from `first` on. The loads run two rows ahead.
__device__ inline void convolve(Half* results, const Half* x, const float (&taps)[SIZE][SIZE], float bias,
                                const Patch& patch, int first) {
  constexpr int kRowsRead = kRowsAtOnce + SIZE - 1, kAhead = 2;
  float sums[kRowsAtOnce * kColumns];
  Half loaded[kRowsRead][kSpan];
#pragma unroll
  for (float& sum : sums) sum = bias;
#pragma unroll
  for (int row = 0; row < kAhead; ++row) load_row(loaded[row], x, patch, first - kReach + row);
#pragma unroll
  for (int row = 0; row < kRowsRead; ++row) {
    if (row + kAhead < kRowsRead) load_row(loaded[row + kAhead], x, patch, first - kReach + row + kAhead);
    if (!patch.has_row(first - kReach + row)) continue;
    float values[kSpan];
#pragma unroll
    for (int i = 0; i < kSpan; ++i) values[i] = widen(loaded[row][i]);
#pragma unroll
    for (int to = 0; to < kRowsAtOnce; ++to) {
      if (row < to || row >= to + SIZE) continue;
#pragma unroll
      for (int i = 0; i < SIZE * kColumns; ++i) {
        const int tap = i / kColumns, column = i % kColumns;
        sums[to * kColumns + column] += values[column + tap] * taps[row - to][tap];
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kRowsAtOnce * kColumns; ++i)
    results[(first * kColumns + i) * CHANNELS] = Half(pack(sums[i], 0));
}

// A pixel's channels are pieces of eight, which kLanes lanes share.
constexpr int kPieces = CHANNELS / 8;
constexpr int kLanes = kPieces <= 16 ? 4 : kPieces <= 32 ? 8 : kPieces <= 64 ? 16 : 32;
constexpr int kOwnPieces = (kPieces + kLanes - 1) / kLanes;

__device__ inline float sum_of_lanes(float own) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) own += __shfl_xor_sync(~0u, own, distance);
  return own;
}

// Every lane of the warp calls it. `y` is null for those that have no pixel.
__device__ inline void normalise(uint4* y, const uint4* x, const uint4* gain, const uint4* shift,
                                 float epsilon) {
  const int lane = threadIdx.x % kLanes;
  float values[kOwnPieces][8], sum = 0, squares = 0;
#pragma unroll
  for (int own = 0; own < kOwnPieces; ++own) {
    unpack_eight(values[own], lane + own * kLanes < kPieces ? x[lane + own * kLanes] : uint4{});
#pragma unroll
    for (const float value : values[own]) sum += value;
  }
  const float mean = sum_of_lanes(sum) * (1.f / CHANNELS);
#pragma unroll
  for (int own = 0; own < kOwnPieces; ++own) {
    if (lane + own * kLanes >= kPieces) break;
#pragma unroll
    for (float& value : values[own]) {
      value -= mean;
      squares += value * value;
    }
  }
  const float factor = rsqrtf(sum_of_lanes(squares) * (1.f / CHANNELS) + epsilon);
#pragma unroll
  for (int own = 0; own < kOwnPieces; ++own) {
    const int piece = lane + own * kLanes;
    if (!y || piece >= kPieces) break;
    float gains[8], shifts[8];
    unpack_eight(gains, __ldg(gain + piece));
    unpack_eight(shifts, __ldg(shift + piece));
    const auto result = [&](int i) { return values[own][i] * factor * gains[i] + shifts[i]; };
    const auto pair = [&](int i) { return pack(result(i), result(i + 1)); };
    y[piece] = {pair(0), pair(2), pair(4), pair(6)};
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 384 / THREADS)
    depthwise(uint4* y, const Half* x, const Half* weights, const Half* bias,
#if NORM
              const uint4* gain, const uint4* shift, float epsilon,
#endif
              int height, int width) {
  extern __shared__ uint4 results[];
  const unsigned across = (width + kColumns - 1) / kColumns, down = (height + ROWS - 1) / ROWS;
  const int left = blockIdx.x % across * kColumns, top = blockIdx.x / across % down * ROWS;
  const long long image = blockIdx.x / across / down;
  const Patch patch = {(image * height + top) * width + left, top, left, height, width};
#pragma unroll 1
  for (int channel = threadIdx.x; channel < CHANNELS; channel += THREADS) {
    float taps[SIZE][SIZE];
#pragma unroll
    for (int i = 0; i < SIZE * SIZE; ++i) taps[i / SIZE][i % SIZE] = widen(weights[i * CHANNELS + channel]);
#pragma unroll 1
    for (int row = 0; row < ROWS; row += kRowsAtOnce)
      convolve(reinterpret_cast<Half*>(results) + channel, x + channel, taps, widen(bias[channel]), patch,
               row);
  }
  __syncthreads();
  for (int start = 0; start < kPixels; start += THREADS / kLanes) {
    const int pixel = start + threadIdx.x / kLanes, row = pixel / kColumns, column = pixel % kColumns;
    const bool inside = pixel < kPixels && patch.has_row(row) && patch.has_column(column);
    uint4* const to = inside ? y + patch.pixel(row, column) * kPieces : nullptr;
    const uint4* const from = results + min(pixel, kPixels - 1) * kPieces;
#if NORM
    normalise(to, from, gain, shift, epsilon);
#else
    for (int piece = threadIdx.x % kLanes; to && piece < kPieces; piece += kLanes) to[piece] = from[piece];
#endif
  }
}
