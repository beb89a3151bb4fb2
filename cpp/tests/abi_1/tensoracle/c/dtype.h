/* Element types. */
#ifndef TENSORACLE_C_DTYPE_H
#define TENSORACLE_C_DTYPE_H

#include "tensoracle/c/base.h"

typedef int32_t tensoracle_dtype;
enum {
  TENSORACLE_DTYPE_UNKNOWN = 0,
  TENSORACLE_BOOL = 1,
  TENSORACLE_UINT8 = 2,
  TENSORACLE_INT8 = 3,
  TENSORACLE_UINT16 = 4,
  TENSORACLE_INT16 = 5,
  TENSORACLE_UINT32 = 6,
  TENSORACLE_INT32 = 7,
  TENSORACLE_UINT64 = 8,
  TENSORACLE_INT64 = 9,
  TENSORACLE_FLOAT16 = 10,
  TENSORACLE_BFLOAT16 = 11,
  TENSORACLE_FLOAT32 = 12,
  TENSORACLE_FLOAT64 = 13,
  TENSORACLE_FLOAT8_E4M3FN = 14,
  TENSORACLE_FLOAT8_E5M2 = 15,
  TENSORACLE_FLOAT8_E4M3FNUZ = 16,
  TENSORACLE_FLOAT8_E5M2FNUZ = 17,
  TENSORACLE_FLOAT8_E8M0FNU = 18,
  TENSORACLE_COMPLEX64 = 19,
  /* These are packed: several elements share a byte. */
  TENSORACLE_FLOAT4_E2M1FN = 20,
  TENSORACLE_FLOAT6_E2M3FN = 21,
  TENSORACLE_FLOAT6_E3M2FN = 22,
  TENSORACLE_INT4 = 23
};

/* The name that NumPy or ml_dtypes gives the type, such as "bfloat16"; NULL for a value that is not a type.
 */
TENSORACLE_API const char* tensoracle_dtype_name(tensoracle_dtype dtype);
/* The name in a safetensors header, such as "BF16"; NULL where that format has none. */
TENSORACLE_API const char* tensoracle_dtype_safetensors_name(tensoracle_dtype dtype);
/* Accepts both kinds of name. */
TENSORACLE_API tensoracle_dtype tensoracle_dtype_from_name(const char* name);
/* 0 for a value that is not a type. */
TENSORACLE_API uint32_t tensoracle_dtype_bits(tensoracle_dtype dtype);

#endif
