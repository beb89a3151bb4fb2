// ONNX's NonMaxSuppression. One block selects the boxes of each group, which is one class of one image. A
// second kernel joins the groups' lists. Equal scores keep the order of their boxes.
#include "block_sums.cuh"
#include "sorted_keys.cuh"

constexpr int kThreads = 1024;
// Candidates are taken a tile at a time, and each has one thread for each 32 of the tile's.
constexpr int kTile = 128, kWords = kTile / 32, kThreadsPerCandidate = kThreads / kTile;
constexpr int kKeysInSharedMemory = 2048, kKeptInSharedMemory = 1024;

// As the least and the greatest of both coordinates.
__device__ float4 corners_of(const float* boxes, int index, bool centred) {
  const float* box = boxes + 4LL * index;
  const float a = box[0], b = box[1], c = box[2], d = box[3];
  if (centred) return {a - c / 2, b - d / 2, a + c / 2, b + d / 2};
  return {a < c ? a : c, b < d ? b : d, a < c ? c : a, b < d ? d : b};
}

// It rounds as onnxruntime and torchvision do on the CPU. This file is compiled with no fused multiply-add.
__device__ bool overlaps(float4 one, float4 other, float threshold) {
  const float width = fminf(one.z, other.z) - fmaxf(one.x, other.x);
  const float height = fminf(one.w, other.w) - fmaxf(one.y, other.y);
  if (!(width > 0 && height > 0)) return false;
  const float shared = width * height;
  const float both = (one.z - one.x) * (one.w - one.y) + (other.z - other.x) * (other.w - other.y);
  return shared / (both - shared) > threshold;
}

// Gathers the keys of the boxes that may be selected, in any order. Returns their number.
__device__ int find_candidates(Key* keys, const float* scores, int valid, bool has_threshold,
                               float threshold) {
  __shared__ int found;
  if (threadIdx.x == 0) found = 0;
  __syncthreads();
  const unsigned lane = threadIdx.x % 32;
  for (int first = threadIdx.x - lane; first < valid; first += kThreads) {
    const int index = first + lane;
    const float score = index < valid ? scores[index] : 0;
    const bool passes = index < valid && (!has_threshold || score > threshold);
    const unsigned passing = __ballot_sync(~0u, passes);
    int start = lane == 0 && passing ? atomicAdd(&found, __popc(passing)) : 0;
    start = __shfl_sync(~0u, start, 0);
    if (passes) keys[start + __popc(passing & ((1u << lane) - 1))] = key_of(score, index);
  }
  __syncthreads();
  return found;
}

// Only the first `valid` boxes of each image count. `keys` is room for a sort that shared memory cannot hold.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    select_boxes(int* chosen, int* counts, Key* keys, const float* boxes, const float* scores,
                 const long long* valid, const long long* most, const float* iou_threshold,
                 const float* score_threshold, int classes, int size, int room, int centred,
                 int has_score_threshold) {
  __shared__ Key near_keys[kKeysInSharedMemory];
  __shared__ float4 near_kept[kKeptInSharedMemory], tile[kTile];
  __shared__ unsigned earlier[kTile]
                             [kWords];  // for each of the tile's boxes, those before it that overlap it
  __shared__ bool suppressed[kTile];
  __shared__ int kept_so_far;

  const long long group = blockIdx.x;
  boxes += group / classes * size * 4;
  chosen += group * room;
  keys += group * size;
  const int limit = static_cast<int>(max(0LL, min(*most, static_cast<long long>(room))));
  const int count = find_candidates(keys, scores + group * size, static_cast<int>(min(*valid, 0LL + size)),
                                    has_score_threshold, *score_threshold);
  if (count <= kKeysInSharedMemory) {
    for (int index = threadIdx.x; index < count; index += kThreads) near_keys[index] = keys[index];
    keys = near_keys;
    __syncthreads();
  }
  sort_keys(keys, count);

  const float threshold = *iou_threshold;
  const int own = threadIdx.x % kTile, part = threadIdx.x / kTile;
  int kept = 0;
  for (int first = 0; first < count && kept < limit; first += kTile) {
    const int in_tile = min(kTile, count - first);
    if (part == 0) {
      suppressed[own] = own >= in_tile;
      if (own < in_tile) tile[own] = corners_of(boxes, static_cast<int>(keys[first + own]), centred);
    }
    __syncthreads();
    if (own < in_tile) {
      const float4 box = tile[own];
      bool is_suppressed = false;
      const int near = min(kept, kKeptInSharedMemory);
#pragma unroll 4
      for (int other = part; other < near; other += kThreadsPerCandidate)
        is_suppressed |= overlaps(near_kept[other], box, threshold);
      for (int other = near + part; other < kept && !is_suppressed; other += kThreadsPerCandidate)
        is_suppressed = overlaps(corners_of(boxes, chosen[other], centred), box, threshold);
      if (is_suppressed) suppressed[own] = true;

      constexpr int kBits = kTile / kThreadsPerCandidate;
      unsigned bits = 0;
      for (int bit = 0; bit < kBits && part * kBits + bit < own; ++bit)
        bits |= overlaps(tile[part * kBits + bit], box, threshold) << bit;
      static_assert(kBits == 16);
      reinterpret_cast<unsigned short*>(earlier[own])[part] = bits;
    }
    __syncthreads();

    // One warp settles the tile, 32 boxes at a time.
    if (threadIdx.x < 32) {
      const unsigned lane = threadIdx.x;
      unsigned staying[kWords];
#pragma unroll
      for (int word = 0; word < kWords; ++word) {
        const int candidate = word * 32 + lane;
        bool may_stay = !suppressed[candidate];
#pragma unroll
        for (int before = 0; before < word; ++before)
          may_stay = may_stay && !(earlier[candidate][before] & staying[before]);
        const unsigned rivals = may_stay ? earlier[candidate][word] : 0;
        // A box stays if none of its rivals does. Each round settles at least one more box.
        unsigned stay = __ballot_sync(~0u, may_stay), last;
        do {
          last = stay;
          stay = __ballot_sync(~0u, may_stay && !(rivals & last));
        } while (stay != last);
        staying[word] = stay;
        const int place = kept + __popc(stay & ((1u << lane) - 1));
        if (stay >> lane & 1 && place < limit) {
          chosen[place] = static_cast<int>(keys[first + candidate]);
          if (place < kKeptInSharedMemory) near_kept[place] = tile[candidate];
        }
        kept += __popc(stay);
      }
      if (lane == 0) kept_so_far = min(kept, limit);
    }
    __syncthreads();
    kept = kept_so_far;
  }
  if (threadIdx.x == 0) counts[group] = kept;
}

// Writes a row of image, class and box for each chosen box. The rows past `length` are zeros.
extern "C" __global__ void __launch_bounds__(256)
    join_boxes(long long* selected, long long* length, const int* chosen, const int* counts, int groups,
               int classes, int room) {
  long long total = 0;
  const long long group = blockIdx.x, start = start_of_block(counts, groups, total);
  if (group == 0 && blockIdx.y == 0 && threadIdx.x == 0) *length = total;
  if (group >= groups) return;
  const int stride = gridDim.y * blockDim.x, first = blockIdx.y * blockDim.x + threadIdx.x;
  for (int index = first; index < counts[group]; index += stride) {
    long long* const row = selected + 3 * (start + index);
    row[0] = group / classes;
    row[1] = group % classes;
    row[2] = chosen[group * room + index];
  }
  for (long long spare = 3 * max(group * room, total) + first; spare < 3 * (group + 1) * room;
       spare += stride)
    selected[spare] = 0;
}
