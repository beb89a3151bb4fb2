// Packs a mask for the attention kernels, once for all the layers that share it.
//
// `visible` is [masks, rows, columns], where the last two may be 1 and broadcast. A block of threads takes one
// mask's block of `block_rows` queries. It writes their bits, and lists the tiles of keys that any of them sees:
// attention_problem.cuh has both layouts.
//
// Unless `hiding` is 0, hidden scores are finite. A query that sees no key then weighs the hidden ones, and so its
// block visits every tile.

constexpr int kMostRows = 256;
enum TileState { kShows = 1, kHides = 2 };

extern "C" __global__ void __launch_bounds__(1024)
    attention_mask(unsigned* bits, int* lists, const bool* visible, int rows, int columns, int queries,
                   int keys, int block_rows, int blocks, int tile, int causal, int hiding) {
  __shared__ int sees[kMostRows];
  const int lane = threadIdx.x % 32, tiles = (keys + tile - 1) / tile;
  const long long mask = blockIdx.x / blocks;
  const int block = blockIdx.x % blocks, first = block * block_rows;
  int* const list = lists + blockIdx.x * (tiles + 1ll);
  for (int own = threadIdx.x; own < tiles; own += blockDim.x) list[1 + own] = 0;
  if (threadIdx.x < kMostRows) sees[threadIdx.x] = threadIdx.x >= block_rows || first + threadIdx.x >= queries;
  __syncthreads();

  // Each thread makes one word. The 32 words of a warp are of one tile, unless a block has one row.
  const int words = tiles * block_rows * 4;
  for (int word = threadIdx.x; word < words; word += blockDim.x) {
    const int own = word / 4 / block_rows, row = word / 4 % block_rows, query = min(first + row, queries - 1);
    const bool* const flags = visible + (mask * rows + min(query, rows - 1)) * columns;
    unsigned shown = 0, inside = 0;
#pragma unroll
    for (int bit = 0; bit < 32; ++bit) {
      const int column = bit / 2 * 8 + word % 4 * 2 + bit % 2, key = own * tile + column;
      const bool exists = column < tile && key < keys, flag = flags[min(key, columns - 1)];
      inside |= unsigned{exists} << bit;
      shown |= unsigned{exists && flag && (!causal || key <= query)} << bit;
    }
    bits[((mask * tiles + own) * blocks + block) * block_rows * 4 + word % (block_rows * 4)] = shown;
    if (shown) atomicOr(&sees[row], 1);
    unsigned state = (shown ? kShows : 0) | (shown != inside ? kHides : 0);
    if (block_rows > 1) state = __reduce_or_sync(~0u, state);
    if (block_rows == 1 || lane == 0) atomicOr(&list[1 + own], state);
  }
  __syncthreads();
  const bool visits_all = __syncthreads_or(hiding && threadIdx.x < kMostRows && !sees[threadIdx.x]);
  if (threadIdx.x >= 32) return;

  int count = 0;
  for (int start = 0; start < tiles; start += 32) {
    const int own = start + lane, state = own < tiles ? __ldcg(&list[1 + own]) : 0;
    const bool visits = own < tiles && (visits_all || state & kShows);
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
