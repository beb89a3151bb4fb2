// Sorting scores within one block.
#pragma once

using Key = unsigned long long;

// Keys rise as scores fall, and then as indices rise. NaN counts as the highest score, as in torch.sort.
__device__ Key key_of(float score, int index) {
  const unsigned bits = score != score ? 0x7fffffffu : __float_as_uint(score + 0.0f);
  const unsigned rising = bits & 0x80000000u ? ~bits : bits | 0x80000000u;
  return static_cast<Key>(~rising) << 32 | static_cast<unsigned>(index);
}

// A bitonic sort in which every exchange rises, so that keys past `count` need no memory.
__device__ void sort_keys(Key* keys, int count) {
  for (unsigned span = 2; span / 2 < count; span *= 2) {
    for (unsigned distance = span / 2; distance > 0; distance /= 2) {
      for (unsigned pair = threadIdx.x;; pair += blockDim.x) {
        const unsigned low = (pair & ~(distance - 1)) * 2 + (pair & (distance - 1));
        const unsigned high = distance == span / 2 ? low ^ (span - 1) : low + distance;
        if (low >= count) break;
        if (high >= count) continue;
        const Key one = keys[low], other = keys[high];
        if (one < other) continue;
        keys[low] = other;
        keys[high] = one;
      }
      __syncthreads();
    }
  }
}
