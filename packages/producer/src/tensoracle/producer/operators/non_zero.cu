// The positions of the true elements of a flat mask, in order. One kernel counts each tile's, and one lists
// them.
#include "block_sums.cuh"

constexpr int kThreads = 256, kFlagsPerThread = 8, kTile = kThreads * kFlagsPerThread;

// One bit for each of this thread's flags, which are neighbours.
__device__ unsigned own_flags(const bool* flags, long long size) {
  const long long first = static_cast<long long>(blockIdx.x) * kTile + threadIdx.x * kFlagsPerThread;
  unsigned bits = 0;
#pragma unroll
  for (int offset = 0; offset < kFlagsPerThread; ++offset) {
    if (first + offset < size && reinterpret_cast<const unsigned char*>(flags)[first + offset])
      bits |= 1u << offset;
  }
  return bits;
}

extern "C" __global__ void __launch_bounds__(kThreads)
    count_flags(int* counts, const bool* flags, long long size) {
  int total = 0;
  sum_before(__popc(own_flags(flags, size)), total);
  if (threadIdx.x == 0) counts[blockIdx.x] = total;
}

// The positions past `length` are 0, so that a lookup with them stays inside its table.
extern "C" __global__ void __launch_bounds__(kThreads)
    list_flags(long long* positions, long long* length, const bool* flags, const int* counts,
               long long size) {
  long long total = 0;
  const long long start = start_of_block(counts, gridDim.x, total);
  const long long tile = static_cast<long long>(blockIdx.x) * kTile;
  unsigned bits = own_flags(flags, size);
  int in_tile = 0;
  long long place = start + sum_before(__popc(bits), in_tile);
  for (; bits; bits &= bits - 1) positions[place++] = tile + threadIdx.x * kFlagsPerThread + __ffs(bits) - 1;
  for (long long spare = max(tile, total) + threadIdx.x; spare < min(tile + kTile, size); spare += kThreads)
    positions[spare] = 0;
  if (blockIdx.x == 0 && threadIdx.x == 0) *length = total;
}
