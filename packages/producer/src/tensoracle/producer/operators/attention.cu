// y = softmax(scale * (q @ k^T + q_extra @ k_extra^T) + bias, over the keys that the mask shows) @ v
//
// The scores, the softmax and the sums are in fp32. attention.py declares the operands and sets the macros.
#if HOPPER
#include "attention_hopper.cuh"
#else
#include "attention_portable.cuh"
#endif

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    attention(Half* y, void* maps, OPERAND(q), OPERAND(k), OPERAND(v),
#if EXTRA
              const Half* q_extra, const Half* k_extra, int extra,
#endif
#if BIAS
              const Half* bias, int bias_batch, int bias_heads, int bias_rows, int bias_columns,
#endif
#if MASK
              const unsigned* bits, const int* lists, int mask_batch, int mask_heads, int mask_rows,
              int hiding,
#endif
              int batch, int heads, int key_heads, int queries, int keys, int width, float scale,
              int heads_together, int blind) {
  if (keys == 0) {
    const long long count = 1ll * batch * queries * heads * width;
    for (long long i = blockIdx.x * kThreads + threadIdx.x; i < count; i += gridDim.x * kThreads) y[i] = 0;
    return;
  }
  if (blockIdx.x >= worker_count()) return;
  Problem p = {y,         OPERAND_OF(q), OPERAND_OF(k), OPERAND_OF(v), batch, heads,
               key_heads, queries,       keys,          width,         scale, heads_together};
#if EXTRA
  p.q_extra = q_extra;
  p.k_extra = k_extra;
  p.extra = extra;
#endif
#if BIAS
  p.bias = bias;
  p.bias_batch = bias_batch;
  p.bias_heads = bias_heads;
  p.bias_rows = bias_rows;
  p.bias_columns = bias_columns;
#endif
#if MASK
  p.bits = bits;
  p.lists = lists;
  p.mask_batch = mask_batch;
  p.mask_heads = mask_heads;
  p.mask_rows = mask_rows;
  p.hiding = hiding;
#endif
  p.blind = blind;
  attend(p, maps);
}
