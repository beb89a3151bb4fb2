// A layer norm of rows of WIDTH halves, or without CENTRES an RMS norm. LANES lanes share a row. Sums are in
// fp32.
#include "pieces.cuh"

constexpr int kThreads = 256, kPieces = WIDTH / 8, kOwnPieces = (kPieces + LANES - 1) / LANES;

__device__ inline float mean_of_row(float own) {
#pragma unroll
  for (int distance = 1; distance < LANES; distance *= 2) own += __shfl_xor_sync(~0u, own, distance);
  return own * (1.f / WIDTH);
}

// Calls `use(piece, values)` with each eight that this lane has.
template <typename Use>
__device__ inline void for_pieces(const uint4 (&pieces)[kOwnPieces], Use use) {
#pragma unroll
  for (int own = 0; own < kOwnPieces; ++own) {
    float values[8];
    unpack_eight(values, pieces[own]);
    if (const int piece = threadIdx.x % LANES + own * LANES; kPieces % LANES == 0 || piece < kPieces)
      use(piece, values);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    row_norm(uint4* y, const uint4* x, const uint4* gain, const uint4* shift, float epsilon, long long rows) {
  // Backwards, since the L2 cache has the rows that the last kernel wrote last. Spare lanes repeat the first
  // row.
  const long long row = max(rows - 1 - (1ll * blockIdx.x * kThreads + threadIdx.x) / LANES, 0ll);
  uint4 pieces[kOwnPieces];
#pragma unroll
  for (int own = 0; own < kOwnPieces; ++own)
    pieces[own] = __ldg(x + row * kPieces + min(threadIdx.x % LANES + own * LANES, kPieces - 1));
  float sum = 0, squares = 0;
  for_pieces(pieces, [&](int, const float (&values)[8]) {
    for (const float value : values) sum += value;
  });
  const float mean = CENTRES ? mean_of_row(sum) : 0;
  for_pieces(pieces, [&](int, const float (&values)[8]) {
    for (const float value : values) squares += (value - mean) * (value - mean);
  });
  const float factor = rsqrtf(mean_of_row(squares) + epsilon);
  for_pieces(pieces, [&](int piece, float (&values)[8]) {
    float gains[8], shifts[8];
    unpack_eight(gains, __ldg(gain + piece));
    unpack_eight(shifts, __ldg(shift + piece));
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = (values[i] - mean) * factor * gains[i] + shifts[i];
    y[row * kPieces + piece] = pack_eight(values);
  });
}
