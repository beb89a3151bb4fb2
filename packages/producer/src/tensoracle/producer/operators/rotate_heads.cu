// Rotary positions for the queries and the keys, after an RMS norm of each head if NORM is set:
//
//     y[d] = the sum over i < 2 of  head[columns[i, d]] * factors[is a key, i, d] * tables[i][token, d]
//
// That covers halves and interleaved pairs, a part of a head, and a norm's gain. The first `skipped` tokens
// are copied. y is [batch, tokens, all the queries' heads and then the keys'].
#include "heads.cuh"

// Each lane has eight columns of kHeadsAtOnce heads of one token.
constexpr int kPieces = WIDTH / 8, kHeadsAtOnce = 4, kThreads = 256;
constexpr int kLanes = kPieces <= 4 ? 4 : kPieces <= 8 ? 8 : kPieces <= 16 ? 16 : 32;

template <class Four, class Number>
__device__ inline void load_eight(Number (&to)[8], const Number* from) {
  const Four low = __ldg(reinterpret_cast<const Four*>(from)),
             high = __ldg(reinterpret_cast<const Four*>(from) + 1);
  const Number all[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 8; ++i) to[i] = all[i];
}

__device__ inline float norm_factor(const float (&values)[8], bool has_piece, float epsilon) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) squares += values[i] * values[i];
  if (!has_piece) squares = 0;
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) squares += __shfl_xor_sync(~0u, squares, distance);
  return rsqrtf(squares * (1.f / WIDTH) + epsilon);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    rotate_heads(uint4* y, OPERAND(q), OPERAND(k), const float* first, const float* second,
                 const float* factors, const int* columns, int batch, int tokens, int heads, int key_heads,
                 int table_batch, int table_tokens, int skipped, float epsilon) {
  __shared__ float exchanged[8 * kThreads];
  const unsigned query_groups = (heads + kHeadsAtOnce - 1) / kHeadsAtOnce;
  const unsigned groups = query_groups + (key_heads + kHeadsAtOnce - 1) / kHeadsAtOnce;
  const unsigned wanted = blockIdx.x * (kThreads / kLanes) + threadIdx.x / kLanes;
  const unsigned number = min(wanted, batch * tokens * groups - 1), row = number / groups;
  const int token = row % tokens, of_batch = row / tokens, lane = threadIdx.x % kLanes;
  const bool is_key = number % groups >= query_groups, has_piece = lane < kPieces;
  const int head = (number % groups - (is_key ? query_groups : 0)) * kHeadsAtOnce;
  const int count = is_key ? key_heads : heads, column = has_piece ? 8 * lane : 0;

  uint4 pieces[kHeadsAtOnce];
#pragma unroll
  for (int h = 0; h < kHeadsAtOnce; ++h) {
    const Half* const from =
        (is_key ? OPERAND_OF(k) : OPERAND_OF(q)).at(of_batch, min(head + h, count - 1), token);
    pieces[h] = __ldg(reinterpret_cast<const uint4*>(from + column));
  }
  const long long table_row =
      of_batch % table_batch * table_tokens + min(max(token - skipped, 0), table_tokens - 1);
  float weights[2][8];
  int places[2][8];
#pragma unroll
  for (int term = 0; term < 2; ++term) {
    float table[8];
    load_eight<float4>(table, (term ? second : first) + table_row * WIDTH + column);
    load_eight<float4>(weights[term], factors + (2 * is_key + term) * WIDTH + column);
    load_eight<int4>(places[term], columns + term * WIDTH + column);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const unsigned own = places[term][i];
      weights[term][i] *= table[i];
      places[term][i] = own % 8 * kThreads + threadIdx.x - lane + own / 8;
    }
  }

  y += (1ll * row * (heads + key_heads) + (is_key ? heads : 0) + head) * kPieces + lane;
#pragma unroll
  for (int h = 0; h < kHeadsAtOnce; ++h) {
    float values[8];
    unpack_eight(values, pieces[h]);
    const float factor = NORM ? norm_factor(values, has_piece, epsilon) : 1;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) exchanged[i * kThreads + threadIdx.x] = values[i] * factor;
    __syncwarp();
    const auto result = [&](int i) {
      return exchanged[places[0][i]] * weights[0][i] + exchanged[places[1][i]] * weights[1][i];
    };
    const auto pair = [&](int i) { return pack(result(i), result(i + 1)); };
    if (wanted == number && has_piece && head + h < count)
      y[h * kPieces] = token < skipped ? pieces[h] : uint4{pair(0), pair(2), pair(4), pair(6)};
  }
}
