// Sums over the threads of a block, whose size is a multiple of 32. Every thread must make each call.
#pragma once

// The sum of `value` over the threads before this one. `total` gets that over all of them.
template <class Number>
__device__ Number sum_before(Number value, Number& total) {
  __shared__ Number of_warp[32];
  const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  Number through = value;
  for (unsigned distance = 1; distance < 32; distance *= 2) {
    const Number other = __shfl_up_sync(~0u, through, distance);
    if (lane >= distance) through += other;
  }
  __syncthreads();  // an earlier call may still be reading
  if (lane == 31) of_warp[warp] = through;
  __syncthreads();
  Number before = through - value;
  total = 0;
  for (unsigned other = 0; other < blockDim.x / 32; ++other) {
    if (other < warp) before += of_warp[other];
    total += of_warp[other];
  }
  return before;
}

// `counts` has one number for each of `blocks` blocks. Gives the sum of those before this block's.
__device__ inline long long start_of_block(const int* counts, long long blocks, long long& total) {
  long long earlier = 0, all = 0, start = 0;
  for (long long block = threadIdx.x; block < blocks; block += blockDim.x) {
    if (block < blockIdx.x) earlier += counts[block];
    all += counts[block];
  }
  sum_before(earlier, start);
  sum_before(all, total);
  return start;
}
