// 16-bit floats as their bits, which spares the compiler CUDA's large headers. BFLOAT chooses bfloat16.
#pragma once

#if BFLOAT
#define HALF_NAME "bf16"
#else
#define HALF_NAME "f16"
#endif

using Half = unsigned short;
using HalfPair = unsigned;  // the first is in the low bits

__device__ inline HalfPair pack(float first, float second) {
  HalfPair pair;
  asm("cvt.rn." HALF_NAME "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

__device__ inline float widen(Half bits) {
#if BFLOAT
  return __uint_as_float(unsigned{bits} << 16);
#else
  float number;
  asm("cvt.f32.f16 %0, %1;" : "=f"(number) : "h"(bits));
  return number;
#endif
}

__device__ inline float2 unpack(HalfPair pair) { return {widen(Half(pair)), widen(Half(pair >> 16))}; }

__device__ inline void unpack_eight(float (&to)[8], uint4 piece) {
  const HalfPair pairs[] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
  for (int i = 0; i < 8; ++i) to[i] = i % 2 ? unpack(pairs[i / 2]).y : unpack(pairs[i / 2]).x;
}

__device__ inline unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Four 8 x 8 matrices. Lanes 8i to 8i + 7 give the addresses of matrix i's rows.
__device__ inline void load_matrices(HalfPair (&to)[4], unsigned row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

__device__ inline void load_transposed_matrices(HalfPair (&to)[4], unsigned row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

// sums [16, 8] += a [16, 16] @ b [16, 8], by one warp.
__device__ inline void multiply_add(float* sums, const HalfPair (&a)[4], HalfPair b0, HalfPair b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF_NAME "." HALF_NAME
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
