// An operand of [batch, head, token, width], of which only the last axis need be contiguous.
#pragma once

#include "halves.cuh"

struct Operand {
  const Half* data;
  long long token_step, head_step, batch_step;

  __device__ const Half* at(int batch, int head, int token) const {
    return data + batch * batch_step + head * head_step + token * token_step;
  }
};

// A kernel's parameters for it, and the Operand that they make.
#define OPERAND(x) \
  const Half *x, long long x##_start, long long x##_token, long long x##_head, long long x##_batch
#define OPERAND_OF(x) \
  Operand { x + x##_start, x##_token, x##_head, x##_batch }

// Both factors of a product may order their columns as they like. So of each 32, a lane takes eight in a row.
__device__ inline uint4 load_for_products(const Half* row, int step, int width) {
  const int column = 32 * step + threadIdx.x % 4 * 8;
  return column < width ? __ldg(reinterpret_cast<const uint4*>(row + column)) : uint4{};
}

// multiply_add over 32 such columns. `upper` is of the lane's row of a, and `lower` of the row 8 below.
__device__ inline void multiply_add_twice(float* sums, uint4 upper, uint4 lower, uint4 b) {
  multiply_add(sums, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
  multiply_add(sums, {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
}
