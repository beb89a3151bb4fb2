// out = layer_norm(x + residual) * gamma + beta over the last axis, in fp16 with fp32 sums.
//
// Launch one block for each row, with a multiple of 32 threads. Any such block gives right results; the
// fastest has one thread for each 32 columns, since the row then stays in registers and is read only once.
#include <cuda_fp16.h>

constexpr int kPacksInRegisters = 4;

template <int Width>
struct alignas(2 * Width) Pack {
  half values[Width];
};

// `partial` has one slot for each warp, and must not be in use by an earlier sum.
__device__ float block_sum(float value, float* partial) {
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
  __syncthreads();
  value = threadIdx.x % 32 < blockDim.x / 32 ? partial[threadIdx.x % 32] : 0.0f;
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// Width 8 moves 16 bytes at a time, and so needs aligned pointers and a multiple of 8 columns. Width 1 takes
// any.
template <int Width>
__global__ void __launch_bounds__(1024)
    residual_layer_norm(half* out, const half* x, const half* residual, const half* gamma, const half* beta,
                        int columns, float epsilon) {
  using Packed = Pack<Width>;
  __shared__ float sums[32], squares[32];
  const size_t start = static_cast<size_t>(blockIdx.x) * columns;
  const Packed* x_row = reinterpret_cast<const Packed*>(x + start);
  const Packed* residual_row = reinterpret_cast<const Packed*>(residual + start);
  const int packs = columns / Width;

  // All the loads are issued before the first is used.
  Packed kept_x[kPacksInRegisters], kept_residual[kPacksInRegisters];
#pragma unroll
  for (int slot = 0; slot < kPacksInRegisters; ++slot) {
    const int index = min(static_cast<int>(threadIdx.x + slot * blockDim.x), packs - 1);
    kept_x[slot] = x_row[index];
    kept_residual[slot] = residual_row[index];
  }

  // Calls `visit(index, sum)` for each of this thread's packs. Those that did not fit are read again.
  const auto for_each_pack = [&](auto visit) {
    const auto add = [&](int index, const Packed left, const Packed right) {
      float sum[Width];
#pragma unroll
      for (int i = 0; i < Width; ++i) sum[i] = __half2float(left.values[i]) + __half2float(right.values[i]);
      visit(index, sum);
    };
    int index = threadIdx.x;
#pragma unroll
    for (int slot = 0; slot < kPacksInRegisters; ++slot, index += blockDim.x) {
      if (index < packs) add(index, kept_x[slot], kept_residual[slot]);
    }
#pragma unroll 1
    for (; index < packs; index += blockDim.x) add(index, x_row[index], residual_row[index]);
  };

  float total = 0;
  for_each_pack([&](int, const float* sum) {
#pragma unroll
    for (int i = 0; i < Width; ++i) total += sum[i];
  });
  const float mean = block_sum(total, sums) / columns;

  // A second pass: the mean of the squares less the square of the mean loses a small variance.
  total = 0;
  for_each_pack([&](int, const float* sum) {
#pragma unroll
    for (int i = 0; i < Width; ++i) total += (sum[i] - mean) * (sum[i] - mean);
  });
  const float scale = rsqrtf(block_sum(total, squares) / columns + epsilon);

  for_each_pack([&](int index, const float* sum) {
    const Packed weight = reinterpret_cast<const Packed*>(gamma)[index];
    const Packed bias = reinterpret_cast<const Packed*>(beta)[index];
    Packed result;
#pragma unroll
    for (int i = 0; i < Width; ++i) {
      result.values[i] = __float2half((sum[i] - mean) * scale * __half2float(weight.values[i]) +
                                      __half2float(bias.values[i]));
    }
    reinterpret_cast<Packed*>(out + start)[index] = result;
  });
}
