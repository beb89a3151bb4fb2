// The order of each row's first `valid` elements, with one block for each row. Equal elements keep their
// order.
#include "sorted_keys.cuh"

constexpr int kThreads = 1024, kKeysInSharedMemory = 4096;

// The places past `valid` are 0. `keys` is room for a sort that shared memory cannot hold.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    sort_rows(long long* order, Key* keys, const float* x, const long long* valid, int size,
              int largest_first) {
  __shared__ Key near_keys[kKeysInSharedMemory];
  const long long start = 1LL * blockIdx.x * size;
  const int count = static_cast<int>(max(0LL, min(*valid, 0LL + size)));
  keys = count <= kKeysInSharedMemory ? near_keys : keys + start;
  const Key flipped = largest_first ? 0 : ~0ull << 32;
  for (int index = threadIdx.x; index < count; index += kThreads)
    keys[index] = key_of(x[start + index], index) ^ flipped;
  __syncthreads();
  sort_keys(keys, count);
  for (int index = threadIdx.x; index < size; index += kThreads)
    order[start + index] = index < count ? static_cast<unsigned>(keys[index]) : 0;
}
