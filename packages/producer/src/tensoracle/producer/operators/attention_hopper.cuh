// Attention for compute capability 9.0, after FlashAttention-3 (Shah et al., 2024).
//
// One warp copies tiles into rings of shared memory. GROUPS groups of four warps take 64 queries each. They
// see one stream of tiles, in which a job follows the last without a pause: while a group computes the
// softmax of one tile, the tensor cores multiply the weights of the tile before by its values. That OVERLAP
// takes registers for both tiles; without it, only the other groups keep the tensor cores busy meanwhile.
#pragma once

#include "attention_problem.cuh"
#include "group_products.cuh"

constexpr int panels_for(int columns) { return (columns + kPanelColumns - 1) / kPanelColumns; }
constexpr int kPanels = panels_for(WIDTH), kKeyPanels = kPanels + panels_for(EXTRA);
constexpr int kBiasPanels = BIAS ? panels_for(TILE) : 0;
constexpr int kQueryPanelBytes = kRows * kPanelRowBytes, kTilePanelBytes = TILE * kPanelRowBytes;
constexpr int kWarps = 4 * GROUPS, kResultPanelBytes = 16 * kPanelRowBytes;
// More than the loader can be ahead of the results.
constexpr int kJobsKept = 8;

enum Map { kQ, kK, kV, kY, kQExtra, kKExtra, kBias, kMaps };
enum TileFlag { kFirst = 1, kLast = 2, kHides = 4, kEnd = 8, kColumnsShift = 4 };

struct Shared {
  char q[QUERY_STAGES][kKeyPanels * kQueryPanelBytes];
  char k[STAGES][kKeyPanels * kTilePanelBytes + kBiasPanels * kQueryPanelBytes];  // and the tile's bias
  char v[STAGES][kPanels * kTilePanelBytes];
  char y[kWarps][kPanels * kResultPanelBytes];
  int4 jobs[kJobsKept];  // where each one's result goes
  uint2 tiles[STAGES];   // flags and number of keys; Job::first_bits
  Barrier k_loaded[STAGES], v_loaded[STAGES], k_free[STAGES], v_free[STAGES], q_free[QUERY_STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ inline void make_maps(const Problem& p, TensorMap* maps, Shared& shared) {
  const int which = threadIdx.x / 32;
  if (which >= kMaps || (which == kBias ? !BIAS : which > kY && !EXTRA)) return;
  const auto of = [&](const Operand& x, int tokens, int heads) {
    return Strided{x.data, {p.width, tokens, heads, p.batch}, {x.token_step, x.head_step, x.batch_step}};
  };
  const auto packed = [](const Half* data, int columns, int rows, int heads, int batch) {
    const long long matrix = 1ll * columns * rows;
    return Strided{data, {columns, rows, heads, batch}, {columns, matrix, matrix * heads}};
  };
  const long long row = p.heads * p.width;
  Strided tensor = of(p.q, p.queries, p.heads);
  if (which == kK) tensor = of(p.k, p.keys, p.key_heads);
  if (which == kV) tensor = of(p.v, p.keys, p.key_heads);
  if (which == kY) tensor = of({p.y, row, p.width, row * p.queries}, p.queries, p.heads);
  if (which == kQExtra) tensor = packed(p.q_extra, p.extra, p.queries, p.heads, p.batch);
  if (which == kKExtra) tensor = packed(p.k_extra, p.extra, p.keys, 1, 1);
  if (which == kBias) tensor = packed(p.bias, p.bias_columns, p.bias_rows, p.bias_heads, p.bias_batch);
  int rows = which == kK || which == kV || which == kKExtra ? TILE : kRows;
  if (which == kY) rows = 16;
  if (which == kBias && p.bias_rows == 1) rows = 1;
  make_map(maps + which, reinterpret_cast<TensorMap*>(shared.y[which]), tensor, rows);
}

class Loader {
 public:
  __device__ Loader(const Problem& p, const TensorMap* maps, Shared& shared)
      : p_(p), maps_(maps), shared_(shared) {}

  // The whole warp reads the lists, and its first lane does the rest.
  __device__ __forceinline__ void run() {
    const int lane = threadIdx.x % 32;
    for (int round = 0; job_.find(p_, round); ++round) {
      const int* const list = MASK ? job_.list(p_) : nullptr;
      const int count = MASK ? list[0] : p_.tiles(), key_head = job_.key_head(p_);
      int listed = 0;
      for (int place = 0; place < count; ++place) {
        if (MASK && place % 32 == 0 && place + lane < p_.tiles()) listed = list[1 + place + lane];
        const int entry = MASK ? __shfl_sync(~0u, listed, place % 32) : 2 * place;
        const int flags = (place ? 0 : kFirst) | (place + 1 < count ? 0 : kLast) | (entry % 2 ? kHides : 0);
        if (lane == 0) load_tile(round, entry / 2, flags, key_head);
        __syncwarp();
      }
    }
    if (lane) return;
    shared_.k_free[ring_.stage].wait(ring_.parity ^ 1);
    shared_.tiles[ring_.stage].x = kEnd;
    shared_.k_loaded[ring_.stage].arrive();
  }

 private:
  // Returns the address after them.
  __device__ __forceinline__ unsigned load_panels(unsigned to, int count, int bytes, Map map, int4 at,
                                                  Barrier& loaded) {
#pragma unroll
    for (int panel = 0; panel < count; ++panel)
      load_panel(to + panel * bytes, maps_ + map, {at.x + panel * kPanelColumns, at.y, at.z, at.w}, loaded);
    return to + count * bytes;
  }

  __device__ __forceinline__ void load_tile(int round, int tile, int flags, int key_head) {
    const int stage = ring_.stage, key = tile * TILE, bias_rows = p_.bias_rows > 1 ? kRows : 1;
    const int4 queries = {0, job_.block * kRows, job_.head, job_.batch},
               keys = {0, key, key_head, job_.batch};
    int bytes = kKeyPanels * kTilePanelBytes + kBiasPanels * bias_rows * kPanelRowBytes;
    const uint2 notice = {unsigned(flags | min(p_.keys - key, TILE) << kColumnsShift),
                          flags & kHides ? job_.first_bits(p_, tile) : 0};
    Barrier& loaded = shared_.k_loaded[stage];
    shared_.k_free[stage].wait(ring_.parity ^ 1);
    shared_.tiles[stage] = notice;
    if (flags & kFirst) {
      shared_.jobs[round % kJobsKept] = queries;
      bytes += kKeyPanels * kQueryPanelBytes;
    }
    loaded.arrive_expecting(bytes);
    unsigned to = load_panels(shared_address(shared_.k[stage]), kPanels, kTilePanelBytes, kK, keys, loaded);
    to = load_panels(to, kKeyPanels - kPanels, kTilePanelBytes, kKExtra, {0, key, 0, 0}, loaded);
    if (BIAS) {
      const int4 at = {key, p_.bias_rows > 1 ? queries.y : 0, job_.head % p_.bias_heads,
                       job_.batch % p_.bias_batch};
      load_panels(to, kBiasPanels, kQueryPanelBytes, kBias, at, loaded);
    }
    if (flags & kFirst) {
      shared_.q_free[query_ring_.stage].wait(query_ring_.parity ^ 1);
      to = shared_address(shared_.q[query_ring_.stage]);
      to = load_panels(to, kPanels, kQueryPanelBytes, kQ, queries, loaded);
      load_panels(to, kKeyPanels - kPanels, kQueryPanelBytes, kQExtra, queries, loaded);
      query_ring_.advance();
    }
    shared_.v_free[stage].wait(ring_.parity ^ 1);
    shared_.v_loaded[stage].arrive_expecting(kPanels * kTilePanelBytes);
    load_panels(shared_address(shared_.v[stage]), kPanels, kTilePanelBytes, kV, keys,
                shared_.v_loaded[stage]);
    ring_.advance();
  }

  const Problem& p_;
  const TensorMap* const maps_;
  Shared& shared_;
  Job job_;
  Ring<STAGES> ring_;
  Ring<QUERY_STAGES> query_ring_;
};

class Computer {
 public:
  __device__ Computer(const Problem& p, const TensorMap* maps, Shared& shared, int warp)
      : p_(p), maps_(maps), shared_(shared), warp_(warp), lane_(threadIdx.x % 32) {}

  __device__ __forceinline__ void run() {
    clear_sums();
    softmax_.reset();
    if (warp_ / 4 == GROUPS - 1) pass_turn();
    next_tile();
    start_scores();
    await_products<0>();
    weigh();
    round_weights();
    next_tile();
    while (!(flags_ & kEnd)) {
      await_turn();
#if OVERLAP
      start_scores();
      start_mixing();
      pass_turn();
      await_products<1>();
#else
      start_mixing();
      await_products<0>();
      finish_mixing();
      start_scores();
      pass_turn();
      await_products<0>();
#endif
      const float2 totals = {softmax_.total[0], softmax_.total[1]};
      const bool starts_job = flags_ & kFirst;
      if (starts_job) softmax_.reset();
      const float2 shrink = weigh();
      // Its loop also keeps the compiler from moving the wait below ahead of the softmax.
      next_tile();
#if OVERLAP
      await_products<0>();
      finish_mixing();
#endif
      round_weights();
      if (starts_job) {
        store_result(totals);
        clear_sums();
      } else {
        scale_rows(sums_, shrink);
      }
    }
    start_mixing();
    await_products<0>();
    finish_mixing();
    store_result({softmax_.total[0], softmax_.total[1]});
    if (warp_ / 4 == 0) await_turn();
    await_stores();
  }

 private:
  // The groups start their products in turn, so that one's softmax runs beside another's products.
  __device__ __forceinline__ void await_turn() {
    asm volatile("bar.sync %0, 256;" ::"r"(1 + warp_ / 4) : "memory");
  }
  __device__ __forceinline__ void pass_turn() {
    asm volatile("bar.arrive %0, 256;" ::"r"(1 + (warp_ / 4 + 1) % GROUPS) : "memory");
  }

  __device__ __forceinline__ void release(Barrier& barrier) {
    if (lane_ == 0) barrier.arrive();
  }

  __device__ __forceinline__ void clear_sums() {
#pragma unroll
    for (int i = 0; i < WIDTH / 2; ++i) sums_[i] = 0;
  }

  __device__ __forceinline__ void next_tile() {
    shared_.k_loaded[k_ring_.stage].wait(k_ring_.parity);
    const uint2 notice = shared_.tiles[k_ring_.stage];
    // The shuffle tells the compiler that the warp does not diverge on them.
    flags_ = __shfl_sync(~0u, notice.x, 0);
    if (MASK && flags_ & kHides) visible_ = load_bits(p_, notice.y, 16 * warp_ + lane_ / 4);
  }

  __device__ __forceinline__ void start_scores() {
    const auto q = matrix_at(shared_address(shared_.q[q_ring_.stage]) + warp_ / 4 * 64 * kPanelRowBytes);
    const auto k = matrix_at(shared_address(shared_.k[k_ring_.stage]));
    begin_products();
#pragma unroll
    for (int step = 0; step < (WIDTH + EXTRA) / 16; ++step) {
      const int column = 16 * step + (16 * step < WIDTH ? 0 : kPanels * kPanelColumns - WIDTH);
      const int panel = column / kPanelColumns, within = column % kPanelColumns * 2;
      product_of_rows<TILE>(scores_, q + (panel * kQueryPanelBytes + within) / 16,
                            k + (panel * kTilePanelBytes + within) / 16, step);
    }
    commit_products();
  }

  __device__ __forceinline__ void start_mixing() {
    constexpr int kAtOnce = WIDTH < 128 ? WIDTH : 128;
    shared_.v_loaded[v_ring_.stage].wait(v_ring_.parity);
    const auto v = matrix_at(shared_address(shared_.v[v_ring_.stage]), kTilePanelBytes);
    pin(sums_);
    begin_products();
#pragma unroll
    for (int step = 0; step < TILE / 16; ++step) {
      const auto rows = v + step * kPanelRowBytes;
      add_product<kAtOnce>(sums_, weights_ + 4 * step, rows);
      if constexpr (WIDTH > kAtOnce)
        add_product<WIDTH - kAtOnce>(sums_ + kAtOnce / 2, weights_ + 4 * step, rows + kTilePanelBytes / 8);
    }
    commit_products();
  }

  __device__ __forceinline__ void finish_mixing() {
    pin(sums_);
    release(shared_.v_free[v_ring_.stage]);
    v_ring_.advance();
  }

  __device__ __forceinline__ void add_bias() {
    const unsigned bias = shared_address(shared_.k[k_ring_.stage]) + kKeyPanels * kTilePanelBytes;
    const int row = p_.bias_rows > 1 ? 16 * warp_ + lane_ % 16 : 0;
#pragma unroll
    for (int step = 0; step < TILE / 16; ++step) {
      HalfPair pairs[4];
      load_matrices(pairs, bias + step / 4 * kQueryPanelBytes + place_in_panel(row, 2 * step + lane_ / 16));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float* const own = scores_ + 8 * step + 2 * i;
        own[0] = fmaf(own[0], p_.scale, unpack(pairs[i]).x);
        own[1] = fmaf(own[1], p_.scale, unpack(pairs[i]).y);
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ float2 weigh() {
    pin(scores_);
    const bool hides = MASK && flags_ & kHides, keeps_bias = BIAS && p_.hiding == kBiasAlone;
    if (hides && keeps_bias) hide(scores_, visible_, 0);
    if (BIAS) add_bias();
    release(shared_.k_free[k_ring_.stage]);
    k_ring_.advance();
    if (flags_ & kLast) {
      release(shared_.q_free[q_ring_.stage]);
      q_ring_.advance();
    }
    if (hides && !keeps_bias) hide(scores_, visible_, p_.hidden_score());
    if (const int columns = flags_ >> kColumnsShift; columns < TILE)
      hide(scores_, {bits_before(columns), bits_before(columns)}, minus_infinity());
    const float2 shrink = softmax_.weigh(scores_, p_.scale);
    pin(scores_);
    return shrink;
  }

  __device__ __forceinline__ void round_weights() {
#pragma unroll
    for (int i = 0; i < TILE / 4; ++i) weights_[i] = pack(scores_[2 * i], scores_[2 * i + 1]);
  }

  __device__ __forceinline__ void store_result(float2 totals) {
    normalise(sums_, totals, p_.blind);
    const unsigned panels = shared_address(shared_.y[warp_]);
    await_stores();
    __syncwarp();
#pragma unroll
    for (int step = 0; step < WIDTH / 16; ++step) {
      HalfPair pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = pack(sums_[8 * step + 2 * i], sums_[8 * step + 2 * i + 1]);
      store_matrices(
          panels + step / 4 * kResultPanelBytes + place_in_panel(lane_ % 16, 2 * step + lane_ / 16), pairs);
    }
    publish_shared_writes();
    __syncwarp();
    const int4 at = shared_.jobs[stored_++ % kJobsKept];
    const bool stores = lane_ == 0 && at.y + 16 * warp_ < p_.queries;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      store_panel(panels + panel * kResultPanelBytes, maps_ + kY,
                  {panel * kPanelColumns, at.y + 16 * warp_, at.z, at.w}, stores);
    }
  }

  const Problem& p_;
  const TensorMap* const maps_;
  Shared& shared_;
  const int warp_, lane_;
  Ring<STAGES> k_ring_, v_ring_;
  Ring<QUERY_STAGES> q_ring_;
  unsigned flags_, stored_ = 0;
  uint2 visible_ = {};
  Softmax softmax_;
  float scores_[TILE / 2], sums_[WIDTH / 2];
  HalfPair weights_[TILE / 4];
};

__device__ inline void attend(const Problem& p, void* workspace) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  TensorMap* const maps = static_cast<TensorMap*>(workspace) + blockIdx.x * kMaps;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  make_maps(p, maps, shared);
  if (threadIdx.x == kThreads - 1) {
    for (int stage = 0; stage < STAGES; ++stage) {
      shared.k_loaded[stage].start(1);
      shared.v_loaded[stage].start(1);
      shared.k_free[stage].start(kWarps);
      shared.v_free[stage].start(kWarps);
    }
    for (Barrier& barrier : shared.q_free) barrier.start(kWarps);
    publish_shared_writes();
  }
  __syncthreads();
  // The loader's group gives most of its registers to the others.
  constexpr int kFew = GROUPS == 2 ? 40 : 32;
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kFew));
    if (warp == 0) Loader(p, maps, shared).run();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
    Computer(p, maps, shared, warp - 4).run();
  }
}
