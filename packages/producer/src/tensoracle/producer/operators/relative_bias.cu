// DeBERTa's bias, from products with tables of relative positions that are never written out:
//
//     y[b, h, i, j] = q_factor * q[b, h, i] . q_table[h, q_places[i, j]] + k_factor * k[b, h, j] . k_table[h,
//     k_places[j, i]]
//
// A block takes 64 x 64 of y for several heads. Near tokens have near places, so a warp multiplies its 16
// tokens by the few rows of the table that they need. Any other places are right too, and take more rounds.
#include "heads.cuh"

constexpr int kSide = 64, kSpan = 96, kPitch = kSpan + 8;

struct Shared {
  Half products[2][kSide][kPitch];
  int lowest[2][4], highest[2][4];  // of the places of each 16 tokens
};

// 16 tokens from `first` on, by the rows from `lowest` to `highest` of the table, as far as kSpan of them.
__device__ inline void multiply(Half (*to)[kPitch], const Operand& x, int batch, int head, int first,
                                int tokens, const Half* table, int lowest, int highest, int width,
                                float factor) {
  const int lane = threadIdx.x % 32;
  uint4 upper[WIDTH / 32], lower[WIDTH / 32];
#pragma unroll
  for (int step = 0; step < WIDTH / 32; ++step) {
    upper[step] = load_for_products(x.at(batch, head, min(first + lane / 4, tokens - 1)), step, width);
    lower[step] = load_for_products(x.at(batch, head, min(first + lane / 4 + 8, tokens - 1)), step, width);
  }
#pragma unroll
  for (int row = 0; row < kSpan; row += 8) {
    if (row % 40 == 0 && lowest + row > highest) break;
    float sums[4] = {};
    const Half* const own = table + min(lowest + row + lane / 4, highest) * width;
#pragma unroll
    for (int step = 0; step < WIDTH / 32; ++step)
      multiply_add_twice(sums, upper[step], lower[step], load_for_products(own, step, width));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      *reinterpret_cast<HalfPair*>(&to[lane / 4 + 8 * half][row + lane % 4 * 2]) =
          pack(sums[2 * half] * factor, sums[2 * half + 1] * factor);
    }
  }
}

extern "C" __global__ void __launch_bounds__(128, 3)
    relative_bias(HalfPair* y, OPERAND(q), OPERAND(k), const Half* q_table, const Half* k_table,
                  const int* q_places, const int* k_places, int batch, int heads, int queries, int keys,
                  int places, int width, float q_factor, float k_factor) {
  __shared__ Shared shared;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, across = (keys + kSide - 1) / kSide;
  const int top = blockIdx.x / across * kSide, left = blockIdx.x % across * kSide;
  if (threadIdx.x < 8) {
    shared.lowest[threadIdx.x / 4][threadIdx.x % 4] = places;
    shared.highest[threadIdx.x / 4][threadIdx.x % 4] = 0;
  }
  __syncthreads();

  // A thread has 16 rows of two columns. Each word holds the places of a row's two.
  unsigned own[2][16] = {};
  const int groups[2] = {warp, lane / 8};
#pragma unroll
  for (int part = 0; part < 2; ++part) {
    int lowest = places, highest = 0;
#pragma unroll
    for (int n = 0; n < 32; ++n) {
      const long long i = min(top + 16 * warp + n / 2, queries - 1),
                      j = min(left + 2 * lane + n % 2, keys - 1);
      const int given = __ldg(part ? k_places + j * queries + i : q_places + i * keys + j);
      const int place = min(max(given < 0 ? given + places : given, 0), places - 1);
      lowest = min(lowest, place);
      highest = max(highest, place);
      own[part][n / 2] |= unsigned(place) << 16 * (n % 2);
    }
    atomicMin(&shared.lowest[part][groups[part]], lowest);
    atomicMax(&shared.highest[part][groups[part]], highest);
  }
  __syncthreads();
  int widest = 0;
  for (int n = 0; n < 8; ++n)
    widest = max(widest, shared.highest[n / 4][n % 4] - shared.lowest[n / 4][n % 4]);

  const int pairs = (keys + 7) / 8 * 4;
  for (int matrix = blockIdx.y; matrix < batch * heads; matrix += gridDim.y) {
    const int of_batch = matrix / heads, head = matrix % heads;
    float sums[32] = {};
    for (int start = 0; start <= widest; start += kSpan) {
      __syncthreads();
      multiply(shared.products[0] + 16 * warp, OPERAND_OF(q), of_batch, head, top + 16 * warp, queries,
               q_table + head * places * width, shared.lowest[0][warp] + start, shared.highest[0][warp],
               width, q_factor);
      multiply(shared.products[1] + 16 * warp, OPERAND_OF(k), of_batch, head, left + 16 * warp, keys,
               k_table + head * places * width, shared.lowest[1][warp] + start, shared.highest[1][warp],
               width, k_factor);
      __syncthreads();
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        // Both halves of a word at once. One that is below `first` wraps around to a large number.
        const unsigned first = (shared.lowest[part][groups[part]] + start) * 0x10001u;
#pragma unroll
        for (int n = 0; n < 32; ++n) {
          const unsigned column = __vsub2(own[part][n / 2], first) >> 16 * (n % 2) & 0xffff;
          const int row = part ? 2 * lane + n % 2 : 16 * warp + n / 2;
          if (column < kSpan) sums[n] += widen(shared.products[part][row][column]);
        }
      }
    }
    HalfPair* to = y + (1ll * matrix * queries + top + 16 * warp) * pairs + left / 2 + lane;
    const int rows = left / 2 + lane < pairs ? queries - top - 16 * warp : 0;
#pragma unroll
    for (int row = 0; row < 16; ++row) {
      if (row < rows) *to = pack(sums[2 * row], sums[2 * row + 1]);
      to += pairs;
    }
  }
}
