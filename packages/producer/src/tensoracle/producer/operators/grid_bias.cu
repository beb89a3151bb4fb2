// The two parts of a decomposed relative-position bias (MViTv2, ViTDet, SAM), for queries on a grid:
//
//     y[b, h, (row, column), :] = concat(by_row[row] @ q[b, (row, column), h], by_column[column] @ the same)
//
// The queries of one row or column of the grid share a table. A warp multiplies 32 of them by it.
#include "heads.cuh"

extern "C" __global__ void __launch_bounds__(128)
    grid_bias(Half* y, OPERAND(q), const Half* by_row, const Half* by_column, int batch, int heads, int rows,
              int columns, int row_terms, int column_terms, int width) {
  const bool is_row = blockIdx.y < rows;
  const int line = is_row ? blockIdx.y : blockIdx.y - rows, length = is_row ? columns : rows;
  const int terms = is_row ? row_terms : column_terms, lane = threadIdx.x % 32;
  const Half* const table = (is_row ? by_row : by_column) + 1ll * line * terms * width;
  const unsigned count = batch * heads * length, first = blockIdx.x * 128 + threadIdx.x / 32 * 32;
  if (first >= count) return;

  uint4 queries[4][WIDTH / 32];
  Half* results[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const unsigned wanted = first + 8 * i + lane / 4, number = min(wanted, count - 1);
    const unsigned head = number % heads, along = number / heads % length;
    const long long image = number / heads / length, tokens = rows * columns;
    const int token = is_row ? line * columns + along : along * columns + line;
    const Half* const query = OPERAND_OF(q).at(image, head, token);
#pragma unroll
    for (int step = 0; step < WIDTH / 32; ++step) queries[i][step] = load_for_products(query, step, width);
    Half* const result = y + ((image * heads + head) * tokens + token) * (row_terms + column_terms);
    results[i] = wanted < count ? result + (is_row ? 0 : row_terms) : nullptr;
  }

  // The table's rows are so ordered that a lane gets eight results in a row.
  for (int start = 0; start < terms; start += 32) {
    float sums[2][4][4] = {};
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const int term = min(start + lane / 8 * 8 + 2 * part + lane / 4 % 2, terms - 1);
#pragma unroll
      for (int step = 0; step < WIDTH / 32; ++step) {
        const uint4 b = load_for_products(table + term * width, step, width);
#pragma unroll
        for (int half = 0; half < 2; ++half)
          multiply_add_twice(sums[half][part], queries[2 * half][step], queries[2 * half + 1][step], b);
      }
    }
    const int term = start + lane % 4 * 8;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto pair = [&](int part) {
        return pack(sums[i / 2][part][i % 2 * 2], sums[i / 2][part][i % 2 * 2 + 1]);
      };
      if (results[i] && term < terms)
        *reinterpret_cast<uint4*>(results[i] + term) = {pair(0), pair(1), pair(2), pair(3)};
    }
  }
}
