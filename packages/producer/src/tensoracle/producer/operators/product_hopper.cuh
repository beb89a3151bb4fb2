// A product for compute capability 9.0. A convolution is an implicit one: each tap loads a shifted box of
// pixels.
//
// One thread copies tiles into a ring of shared memory, and two groups of four warps multiply them. With
// TURNS each group has tiles of its own, and stores one while the other group multiplies; otherwise each has
// half of the rows. With PAIRS, the two blocks of a cluster take the same columns, and each loads half of the
// weights for both.
#pragma once

#include "box_copies.cuh"
#include "group_products.cuh"
#include "product_problem.cuh"

constexpr int kBlocks = PAIRS ? 2 : 1, kSlabs = ROWS / (TURNS ? 64 : 128), kRank = IMAGES ? 5 : 2;
constexpr int kRowBytes = ROWS * kPanelRowBytes, kWeightBytes = COLUMNS * kPanelRowBytes;
// If there are registers for it, the addend arrives while the products run.
constexpr bool kAddsLate = kSlabs * COLUMNS <= 256;
// Tiles are dealt out in bands of this many rows of tiles, which the L2 cache holds beside some of the
// weights.
constexpr int kBand = 2048 / (ROWS * kBlocks);

struct Shared {
  char panels[STAGES][kRowBytes + kWeightBytes];
  TensorMap drafts[2];
  Barrier loaded[STAGES], free[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Tile {
  Extent at;
  int image, phase, column;
};

// A tile's rows are a box of pixels, whose sides are powers of two. `bits` has their exponents; images make
// up the rest.
class Tiling {
 public:
  __device__ Tiling(const Problem& p, Extent bits) : bits_(bits), column_tiles_(p.column_tiles()) {
    counts_ = {((p.to.x - 1) >> bits.x) + 1, ((p.to.y - 1) >> bits.y) + 1, ((p.to.z - 1) >> bits.z) + 1};
    const int boxes = counts_.x * counts_.y * counts_.z * ((p.batch - 1) / images() + 1);
    down_ = (boxes + kBlocks - 1) / kBlocks;
  }

  __device__ int images() const { return ROWS >> (bits_.x + bits_.y + bits_.z); }

  // This block's tile in that round. The second of a pair may get one that lies beyond the last image.
  __device__ bool find(int round, Tile& tile) const {
    const unsigned number = (round * worker_blocks() + blockIdx.x) / kBlocks,
                   across = kPhases * column_tiles_;
    if (number >= down_ * across) return false;
    const unsigned first = number / (kBand * across) * kBand, band = min(kBand, down_ - first);
    const unsigned rest = number - first * across,
                   box = (first + rest % band) * kBlocks + blockIdx.x % kBlocks;
    const unsigned line = IMAGES ? box / counts_.x : 0, plane = line / counts_.y;
    tile.at = {int(box - line * counts_.x) << bits_.x, int(line % counts_.y) << bits_.y,
               int(plane % counts_.z) << bits_.z};
    tile.image = plane / counts_.z * images();
    tile.phase = UPSAMPLES ? rest / band / column_tiles_ : 0;
    tile.column = (rest / band - tile.phase * column_tiles_) * COLUMNS;
    return true;
  }

  __device__ Row row(const Problem& p, const Tile& tile, int number) const {
    const int line = number >> bits_.x, plane = line >> bits_.y, image = plane >> bits_.z;
    if constexpr (!IMAGES) return p.row(0, {tile.at.x + number, 0, 0}, 0);
    const Extent at = {tile.at.x + number - (line << bits_.x), tile.at.y + line - (plane << bits_.y),
                       tile.at.z + plane - (image << bits_.z)};
    return p.row(tile.image + image, at, tile.phase);
  }

  // On a GPU with fewer multiprocessors than blocks, the others have nothing to do.
  static __device__ unsigned worker_blocks() {
    unsigned multiprocessors;
    asm("mov.u32 %0, %%nsmid;" : "=r"(multiprocessors));
    return min(gridDim.x, multiprocessors / kBlocks * kBlocks);
  }

 private:
  Extent bits_, counts_;
  unsigned column_tiles_, down_;
};

__device__ inline Boxes<kRank> boxes_of_x(const Problem& p, const Tiling& tiling, Extent bits) {
#if IMAGES
  return {p.x,
          {p.channels, p.from.x, p.from.y, p.from.z, p.batch},
          {kStep, 1 << bits.x, 1 << bits.y, 1 << bits.z, tiling.images()},
          {1, p.strides.x, p.strides.y, p.strides.z, 1}};
#else
  return {p.x, {p.channels, p.from.x}, {kStep, ROWS}, {1, 1}};
#endif
}

__device__ inline void load_tiles(const Problem& p, const Tiling& tiling, const TensorMap* maps,
                                  Shared& shared) {
  const int part = blockIdx.x % kBlocks;
  Ring<STAGES> ring;
  Tile tile;
  for (int round = 0; tiling.find(round, tile); ++round) {
    const Extent corner = p.corner(tile.at, tile.phase);
    const int column = tile.phase * p.column_tiles() * COLUMNS + tile.column + part * COLUMNS / kBlocks;
    Extent tap = {};
#pragma unroll 1
    for (int step = 0, channel = 0; step < p.steps(); ++step, ring.advance()) {
      const unsigned rows = shared_address(shared.panels[ring.stage]);
      Barrier& loaded = shared.loaded[ring.stage];
      shared.free[ring.stage].wait(ring.parity ^ 1);
      loaded.arrive_expecting(kRowBytes + kWeightBytes);
      if constexpr (IMAGES)
        load_box(rows, maps, {channel, corner.x + tap.x, corner.y + tap.y, corner.z + tap.z, tile.image},
                 loaded);
      else
        load_rows<1>(rows, maps, channel, corner.x, loaded);
      load_rows<kBlocks>(rows + kRowBytes + part * kWeightBytes / kBlocks, maps + 1, step * kStep, column,
                         loaded);
      if ((channel += kStep) < p.channels) continue;
      channel = 0;
      if (++tap.x == p.taps.x) tap = {0, tap.y + 1, tap.z};
      if (tap.y == p.taps.y) tap = {0, 0, tap.z + 1};
    }
  }
}

// Both loaders of a pair write into this stage, so both are told.
__device__ inline void release(Barrier& free) {
  const int lane = threadIdx.x % 32;
  if constexpr (PAIRS)
    arrive_in_cluster(free, lane % 2, lane < 2);
  else if (lane == 0)
    free.arrive();
}

__device__ inline void multiply_tiles(const Problem& p, const Tiling& tiling, Shared& shared, int warp) {
  const int group = warp / 4, first_row = TURNS ? 0 : group * ROWS / 2, steps = p.steps();
  Tile tile;
  for (int round = TURNS ? group : 0; tiling.find(round, tile); round += TURNS ? 2 : 1) {
    Row rows[kSlabs][2];
    float sums[kSlabs][COLUMNS / 2];
    Addends<COLUMNS / 2> addends[kSlabs];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int row = first_row + 64 * slab + 16 * (warp % 4) + threadIdx.x % 32 / 4;
      rows[slab][0] = tiling.row(p, tile, row);
      rows[slab][1] = tiling.row(p, tile, row + 8);
      start_sums(sums[slab], p, tile.column);
      pin(sums[slab]);
    }
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      addends[slab].load(p, rows[slab], tile.column);
      if (!kAddsLate) addends[slab].add_to(sums[slab]);
      pin(sums[slab]);
    }
    const unsigned done = round * steps;
    Ring<STAGES> ring = {done % STAGES, done / STAGES % 2};
    Tile next;
    const bool passes_turn = TURNS && tiling.find(round + 1, next);
    if (TURNS && round) asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
    unsigned last = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      // In a cluster, an address's high bits tell the block.
      const unsigned panels = shared_address(shared.panels[ring.stage]) % (1 << 18);
      const auto x = matrix_at(panels + first_row * kPanelRowBytes), weights = matrix_at(panels + kRowBytes);
      shared.loaded[ring.stage].wait(ring.parity);
      begin_products();
#pragma unroll
      for (int i = 0; i < kSlabs * kStep / 16; ++i) {
        const int slab = i % kSlabs, terms = i / kSlabs * 2;
        product_of_rows<COLUMNS>(sums[slab], x + slab * 4 * kPanelRowBytes + terms, weights + terms, 1);
      }
      commit_products();
      await_products<1>();
      if (step) release(shared.free[last]);
      last = ring.stage;
    }
    if (passes_turn) asm volatile("bar.arrive %0, 256;" ::"r"(2 - group) : "memory");
    await_products<0>();
    release(shared.free[last]);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      pin(sums[slab]);
      if (kAddsLate) addends[slab].add_to(sums[slab]);
      store_sums(sums[slab], p, rows[slab], tile.column);
    }
  }
}

__device__ inline void multiply(const Problem& p, Extent bits, void* workspace) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (blockIdx.x >= Tiling::worker_blocks()) return;
  const Tiling tiling(p, IMAGES ? bits : Extent{31 - __clz(ROWS), 0, 0});
  TensorMap* const maps = static_cast<TensorMap*>(workspace) + 2 * blockIdx.x;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp == 0) make_map(maps, shared.drafts, boxes_of_x(p, tiling, bits));
  if (warp == 1) {
    const int columns = kPhases * p.column_tiles() * COLUMNS;
    make_map(maps + 1, shared.drafts + 1,
             Boxes<2>{p.weights, {p.steps() * kStep, columns}, {kStep, COLUMNS / kBlocks}, {1, 1}});
  }
  if (threadIdx.x == 64) {
    for (Barrier& barrier : shared.loaded) barrier.start(1);
    for (Barrier& barrier : shared.free) barrier.start((TURNS ? 4 : 8) * kBlocks);
    publish_shared_writes();
  }
  PAIRS ? meet_cluster() : __syncthreads();
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x == 0) load_tiles(p, tiling, maps, shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    multiply_tiles(p, tiling, shared, warp - 4);
  }
  // A block's barriers must outlast the other's arrivals at them.
  if (PAIRS) leave_cluster();
}
