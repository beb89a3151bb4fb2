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
