// Packs a mask for the attention kernels, once for all the layers that share it.
//
// A block of threads takes one mask's block of `block_rows` queries. It writes their bits, and lists the
// tiles of keys that any of them needs: attention_problem.cuh has both layouts, and the meanings of `hiding`.
//
// With kLowest, a query that sees no key needs them all. With kBiasAlone, `weighed` tells which are needed.

enum Hiding { kMinusInfinity, kLowest, kBiasAlone };

// [batch, heads, rows, columns]. An axis of 1 is broadcast.
struct Flags {
  const bool* data;
  int batch, heads, rows, columns;

  __device__ const bool* row(int of_batch, int head, int query) const {
    const long long matrix = of_batch % batch * heads + head % heads;
    return data + (matrix * rows + min(query, rows - 1)) * columns;
  }
};

// A word with a bit for each of the lane's keys from `first`, its first, to `end`.
__device__ inline unsigned bits_between(int first, int end) {
  const int length = max(end - first, 0), count = length / 8 * 2 + min(length % 8, 2);
  return count >= 32 ? ~0u : (1u << count) - 1;
}

// The same for those whose flag is set.
__device__ inline unsigned pack_row(const bool* row, int columns, int first, int end) {
  const unsigned inside = bits_between(first, end);
  if (columns == 1) return row[0] ? inside : 0;
  unsigned word = 0;
#pragma unroll
  for (int bit = 0; bit < 32; ++bit) {
    if (inside >> bit & 1) word |= unsigned(row[first + bit / 2 * 8 + bit % 2]) << bit;
  }
  return word;
}

constexpr int kMostRows = 256;
enum TileState { kNeeded = 1, kHides = 2 };

extern "C" __global__ void __launch_bounds__(1024)
    attention_mask(unsigned* bits, int* lists, const bool* visible, int batch, int heads, int rows,
                   int columns, const bool* weighed, int weighed_batch, int weighed_heads, int weighed_rows,
                   int weighed_columns, int queries, int keys, int block_rows, int blocks, int tile,
                   int causal, int hiding) {
  __shared__ int sees[kMostRows];
  const int lane = threadIdx.x % 32, tiles = (keys + tile - 1) / tile;
  const long long mask = blockIdx.x / blocks;
  const int block = blockIdx.x % blocks, first = block * block_rows;
  const int of_batch = mask / max(heads, weighed_heads), head = mask % max(heads, weighed_heads);
  const Flags showing = {visible, batch, heads, rows, columns};
  const Flags weighing = {weighed, weighed_batch, weighed_heads, weighed_rows, weighed_columns};
  int* const list = lists + blockIdx.x * (tiles + 1ll);
  for (int own = threadIdx.x; own < tiles; own += blockDim.x) list[1 + own] = 0;
  if (threadIdx.x < kMostRows)
    sees[threadIdx.x] = threadIdx.x >= block_rows || first + threadIdx.x >= queries;
  __syncthreads();

  // Each thread makes one word. The 32 words of a warp are of one tile, unless a block has one row.
  const int words = tiles * block_rows * 4;
  for (int word = threadIdx.x; word < words; word += blockDim.x) {
    const int own = word / 4 / block_rows, row = word / 4 % block_rows, query = min(first + row, queries - 1);
    const int key = own * tile + word % 4 * 2, end = min(keys, (own + 1) * tile);
    const unsigned inside = bits_between(key, end);
    const unsigned shown =
        pack_row(showing.row(of_batch, head, query), columns, key, causal ? min(end, query + 1) : end);
    const unsigned needed = hiding == kBiasAlone
                                ? pack_row(weighing.row(of_batch, head, query), weighed_columns, key, end)
                                : shown;
    bits[((mask * tiles + own) * blocks + block) * block_rows * 4 + word % (block_rows * 4)] = shown;
    if (shown) atomicOr(&sees[row], 1);
    unsigned state = (needed ? kNeeded : 0) | (shown != inside ? kHides : 0);
    if (block_rows > 1) state = __reduce_or_sync(~0u, state);
    if (block_rows == 1 || lane == 0) atomicOr(&list[1 + own], state);
  }
  __syncthreads();
  const bool visits_all =
      __syncthreads_or(hiding == kLowest && threadIdx.x < kMostRows && !sees[threadIdx.x]);
  if (threadIdx.x >= 32) return;

  int count = 0;
  for (int start = 0; start < tiles; start += 32) {
    const int own = start + lane, state = own < tiles ? __ldcg(&list[1 + own]) : 0;
    const bool visits = own < tiles && (visits_all || state & kNeeded);
    const unsigned visited = __ballot_sync(~0u, visits);
    if (visits) list[1 + count + __popc(visited & ((1u << lane) - 1))] = 2 * own + (state & kHides ? 1 : 0);
    count += __popc(visited);
  }
  __syncwarp();
  if (lane) return;
  // A job has at least one tile, which here hides all its keys.
  if (count == 0) list[1] = 1;
  list[0] = max(count, 1);
}
