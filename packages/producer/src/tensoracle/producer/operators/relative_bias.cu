// DeBERTa's bias, from products with tables of relative positions that are never written out:
//
//     y[b, h, i, j] = q_factor * q[b, h, i] . q_table[h, q_places[i, j]]
//                   + k_factor * k[b, h, j] . k_table[h, k_places[i, j]]
//
// A block takes 64 x 64 of y for several heads. Near tokens have near places, so a warp multiplies its 32
// queries or keys by the few rows of the table that they need. Any other places are right too, and take more
// rounds.
#include "heads.cuh"

constexpr int kSide = 64, kSpan = 96, kPitch = kSpan + 8;

struct Shared {
  Half products[2 * kSide][kPitch];  // the queries', and then the keys'; column kSpan is zero
  int lowest[4], highest[4];         // of the places that each warp needs
};

// `tokens` are the lane's four rows. The table's rows are those from `lowest` on, but none beyond `highest`.
__device__ inline void multiply(Half (*to)[kPitch], const uint4 (&tokens)[4][WIDTH / 32], const Half* table,
                                int lowest, int highest, int width, float factor) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int row = 0; row < kSpan; row += 8) {
    float sums[8] = {};
    const Half* const own = table + unsigned(min(lowest + row + lane / 4, highest) * width);
#pragma unroll
    for (int step = 0; step < WIDTH / 32; ++step) {
      const uint4 b = load_for_products(own, step, width);
      multiply_add_twice(sums, tokens[0][step], tokens[1][step], b);
      multiply_add_twice(sums + 4, tokens[2][step], tokens[3][step], b);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      *reinterpret_cast<HalfPair*>(&to[8 * i + lane / 4][row + lane % 4 * 2]) =
          pack(sums[2 * i] * factor, sums[2 * i + 1] * factor);
    }
  }
}

// Each word gets the places of one row's two columns. Gives the least and the greatest of them.
__device__ inline int2 load_places(unsigned (&to)[16], const int* from, int top, int left, int queries,
                                   int keys, int places) {
  int2 range = {places, 0};
  const int columns[2] = {min(left, keys - 1), min(left + 1, keys - 1)};
#pragma unroll
  for (int n = 0; n < 32; ++n) {
    const int given = __ldg(from + 1ll * min(top + n / 2, queries - 1) * keys + columns[n % 2]);
    const int place = min(max(given < 0 ? given + places : given, 0), places - 1);
    range = {min(range.x, place), max(range.y, place)};
    to[n / 2] = n % 2 ? to[n / 2] | place << 16 : place;
  }
  return range;
}

extern "C" __global__ void __launch_bounds__(128, 3)
    relative_bias(HalfPair* y, OPERAND(q), OPERAND(k), const Half* q_table, const Half* k_table,
                  const int* q_places, const int* k_places, int batch, int heads, int queries, int keys,
                  int places, int width, float q_factor, float k_factor) {
  __shared__ Shared shared;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, across = (keys + kSide - 1) / kSide;
  const int top = blockIdx.x / across * kSide, left = blockIdx.x % across * kSide;
  shared.products[threadIdx.x][kSpan] = 0;
  if (threadIdx.x < 4) {
    shared.lowest[threadIdx.x] = places;
    shared.highest[threadIdx.x] = 0;
  }
  __syncthreads();

  // A thread has 16 rows of two columns of y, and reads what these two warps have multiplied.
  unsigned own[2][16];
  const int sources[2] = {warp / 2, 2 + lane / 16};
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    int2 range = load_places(own[part], part ? k_places : q_places, top + 16 * warp, left + 2 * lane, queries,
                             keys, places);
#pragma unroll
    for (int distance = 1; distance < 16; distance *= 2)
      range = {min(range.x, __shfl_xor_sync(~0u, range.x, distance)),
               max(range.y, __shfl_xor_sync(~0u, range.y, distance))};
    if (lane % 16) continue;
    atomicMin(&shared.lowest[sources[part]], range.x);
    atomicMax(&shared.highest[sources[part]], range.y);
  }
  __syncthreads();
  int widest = 0;
  for (int n = 0; n < 4; ++n) widest = max(widest, shared.highest[n] - shared.lowest[n]);

  const bool has_keys = warp >= 2;
  const int pairs = (keys + 7) / 8 * 4, first_token = (has_keys ? left : top) + warp % 2 * 32 + lane / 4;
  for (int matrix = blockIdx.y; matrix < batch * heads; matrix += gridDim.y) {
    const int head = matrix % heads;
    uint4 tokens[4][WIDTH / 32];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = min(first_token + 8 * i, (has_keys ? keys : queries) - 1);
      const Half* const row = (has_keys ? OPERAND_OF(k) : OPERAND_OF(q)).at(matrix / heads, head, token);
#pragma unroll
      for (int step = 0; step < WIDTH / 32; ++step) tokens[i][step] = load_for_products(row, step, width);
    }
    HalfPair sums[16] = {};
    for (int start = 0; start <= widest; start += kSpan) {
      __syncthreads();
      multiply(shared.products + 32 * warp, tokens, (has_keys ? k_table : q_table) + head * places * width,
               shared.lowest[warp] + start, shared.highest[warp], width, has_keys ? k_factor : q_factor);
      __syncthreads();
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        // Both halves of a word at once. A place below `first` wraps around, and so gets the zero too.
        const unsigned first = (shared.lowest[sources[part]] + start) * 0x10001u;
#pragma unroll
        for (int row = 0; row < 16; ++row) {
          const unsigned columns = __vminu2(__vsub2(own[part][row], first), kSpan * 0x10001u);
          const int token = part ? kSide + 2 * lane : 16 * warp + row;
          const HalfPair found =
              shared.products[token][columns & 0xffff] | shared.products[token + part][columns >> 16] << 16;
          asm("fma.rn." HALF_NAME "x2 %0, %1, %2, %0;" : "+r"(sums[row]) : "r"(found), "r"(pack(1, 1)));
        }
      }
    }
    HalfPair* to = y + (1ll * matrix * queries + top + 16 * warp) * pairs + left / 2 + lane;
    const int rows = left / 2 + lane < pairs ? queries - top - 16 * warp : 0;
#pragma unroll
    for (int row = 0; row < 16; ++row) {
      if (row < rows) *to = sums[row];
      to += pairs;
    }
  }
}
