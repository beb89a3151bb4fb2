// Attention for every other GPU from compute capability 8.0, so that an engine that was built on Hopper runs
// there too. All warps copy a tile into shared memory, and then each takes 16 queries through it.
#pragma once

#include "attention_problem.cuh"

// The padding spreads a column's pieces over the banks.
constexpr int kKeyPitch = WIDTH + EXTRA + 8, kValuePitch = WIDTH + 8, kKeysAtOnce = TILE % 32 ? 16 : 32;

struct Shared {
  Half k[TILE][kKeyPitch], v[TILE][kValuePitch];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Zeros take the place of what lies beyond `rows` and `columns`.
template <int kColumns>
__device__ inline void copy_tile(Half* to, int pitch, const Half* from, long long step, int rows,
                                 int columns) {
  for (int piece = threadIdx.x; piece < TILE * kColumns / 8; piece += kThreads) {
    const int row = piece * 8 / kColumns, column = piece * 8 % kColumns;
    const bool inside = row < rows && column < columns;
    asm volatile(
        "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to + row * pitch + column)),
        "l"(inside ? from + row * step + column : from), "r"(inside ? 16 : 0)
        : "memory");
  }
}

class Computer {
 public:
  __device__ Computer(const Problem& p, const Job& job, Shared& shared)
      : p_(p), job_(job), shared_(shared), lane_(threadIdx.x % 32), row_(threadIdx.x / 32 * 16 + lane_ / 4) {}

  __device__ void run() {
    const bool computes = row_ < kRows;
    load_queries<WIDTH>(queries_, p_.q.at(job_.batch, job_.head, 0), p_.q.token_step, p_.width);
    if constexpr (EXTRA > 0) {
      const long long head = job_.batch * p_.heads + job_.head;
      load_queries<EXTRA>(queries_ + WIDTH / 16, p_.q_extra + head * p_.queries * p_.extra, p_.extra,
                          p_.extra);
    }
    softmax_.reset();
    const int* const list = MASK ? job_.list(p_) : nullptr;
    for (int place = 0, count = MASK ? list[0] : p_.tiles(); place < count; ++place) {
      const int entry = MASK ? list[1 + place] : 2 * place, tile = entry / 2;
      load_tile(tile * TILE);
      if (!computes) continue;
      const uint2 visible = entry % 2 ? load_bits(p_, job_.first_bits(p_, tile), row_) : uint2{~0u, ~0u};
      for (int key = 0; key < min(TILE, p_.keys - tile * TILE); key += kKeysAtOnce)
        attend_to(tile * TILE, key, {visible.x >> key / 4, visible.y >> key / 4});
    }
    if (computes) store_result();
  }

 private:
  __device__ int query(int half) const { return job_.block * kRows + row_ + 8 * half; }

  template <int kColumns>
  __device__ void load_queries(HalfPair (*to)[4], const Half* from, long long step, int columns) {
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      const int column = i / 2 * 8 + lane_ % 4 * 2, row = query(i % 2);
      const bool inside = row < p_.queries && column < columns;
      to[i / 4][i % 4] = inside ? *reinterpret_cast<const HalfPair*>(from + row * step + column) : 0;
    }
  }

  __device__ void load_tile(int key) {
    const int head = job_.key_head(p_), rows = p_.keys - key;
    __syncthreads();
    copy_tile<WIDTH>(shared_.k[0], kKeyPitch, p_.k.at(job_.batch, head, key), p_.k.token_step, rows,
                     p_.width);
    copy_tile<WIDTH>(shared_.v[0], kValuePitch, p_.v.at(job_.batch, head, key), p_.v.token_step, rows,
                     p_.width);
    if constexpr (EXTRA > 0)
      copy_tile<EXTRA>(shared_.k[0] + WIDTH, kKeyPitch, p_.k_extra + key * p_.extra, p_.extra, rows,
                       p_.extra);
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
  }

  __device__ void add_bias(float (&scores)[kKeysAtOnce / 2], int key) const {
    const long long matrix = job_.batch % p_.bias_batch * p_.bias_heads + job_.head % p_.bias_heads;
#pragma unroll
    for (int i = 0; i < kKeysAtOnce / 4; ++i) {
      const int row = min(query(i % 2), p_.bias_rows - 1);
      const int column = min(key + i / 2 * 8 + lane_ % 4 * 2, p_.bias_columns - 2);
      const Half* const place = p_.bias + (matrix * p_.bias_rows + row) * p_.bias_columns + column;
      const float2 bias = unpack(*reinterpret_cast<const HalfPair*>(place));
      scores[2 * i] = fmaf(scores[2 * i], p_.scale, bias.x);
      scores[2 * i + 1] = fmaf(scores[2 * i + 1], p_.scale, bias.y);
    }
  }

  // `key` counts from the tile's first.
  __device__ void attend_to(int first, int key, uint2 visible) {
    float scores[kKeysAtOnce / 2] = {};
    HalfPair b[4];
#pragma unroll
    for (int step = 0; step < (WIDTH + EXTRA) / 16; ++step) {
#pragma unroll
      for (int part = 0; part < kKeysAtOnce / 16; ++part) {
        const int row = key + 16 * part + lane_ % 16;
        load_matrices(b, shared_address(&shared_.k[row][16 * step + lane_ / 16 * 8]));
        multiply_add(scores + 8 * part, queries_[step], b[0], b[2]);
        multiply_add(scores + 8 * part + 4, queries_[step], b[1], b[3]);
      }
    }
    const bool keeps_bias = BIAS && p_.hiding == kBiasAlone;
    if (MASK && keeps_bias) hide(scores, visible, 0);
    if (BIAS) add_bias(scores, first + key);
    if (MASK && !keeps_bias) hide(scores, visible, p_.hidden_score());
    if (const int columns = p_.keys - first - key; columns < kKeysAtOnce)
      hide(scores, {bits_before(columns), bits_before(columns)}, minus_infinity());
    scale_rows(sums_, softmax_.weigh(scores, p_.scale));
#pragma unroll
    for (int part = 0; part < kKeysAtOnce / 16; ++part) {
      const float* const w = scores + 8 * part;
      const HalfPair weights[4] = {pack(w[0], w[1]), pack(w[2], w[3]), pack(w[4], w[5]), pack(w[6], w[7])};
#pragma unroll
      for (int step = 0; step < WIDTH / 16; ++step) {
        const int row = key + 16 * part + lane_ % 16;
        load_transposed_matrices(b, shared_address(&shared_.v[row][16 * step + lane_ / 16 * 8]));
        multiply_add(sums_ + 8 * step, weights, b[0], b[1]);
        multiply_add(sums_ + 8 * step + 4, weights, b[2], b[3]);
      }
    }
  }

  __device__ void store_result() {
    normalise(sums_, {softmax_.total[0], softmax_.total[1]}, p_.blind);
#pragma unroll
    for (int i = 0; i < WIDTH / 4; ++i) {
      const int column = i / 2 * 8 + lane_ % 4 * 2, row = query(i % 2);
      if (row >= p_.queries || column >= p_.width) continue;
      const long long head = (1ll * job_.batch * p_.queries + row) * p_.heads + job_.head;
      *reinterpret_cast<HalfPair*>(p_.y + head * p_.width + column) = pack(sums_[2 * i], sums_[2 * i + 1]);
    }
  }

  const Problem& p_;
  const Job& job_;
  Shared& shared_;
  const int lane_, row_;
  Softmax softmax_;
  HalfPair queries_[(WIDTH + EXTRA) / 16][4];
  float sums_[WIDTH / 2] = {};
};

__device__ inline void attend(const Problem& p, void*) {
  extern __shared__ __align__(16) char memory[];
  Job job;
  for (int round = 0; job.find(p, round); ++round) Computer(p, job, *reinterpret_cast<Shared*>(memory)).run();
}
