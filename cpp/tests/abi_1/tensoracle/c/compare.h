/* Measures how far a candidate tensor is from a reference. The caller sets the limits. */
#ifndef TENSORACLE_C_COMPARE_H
#define TENSORACLE_C_COMPARE_H

#include "tensoracle/c/dtype.h"

/* One side of a comparison, borrowed for the call. Zero it first: that means dense, native, host memory. */
typedef struct tensoracle_compare_operand {
  size_t struct_size;
  const void* data;       /* the first element; it need not be aligned */
  const int64_t* strides; /* bytes for each axis, of any sign; NULL for row-major without gaps */
  tensoracle_dtype dtype; /* any but the complex and the packed ones */
  int32_t byte_swapped;   /* nonzero if the byte order is not this machine's */
  int32_t on_gpu;         /* nonzero for memory of `device`, which is read on its default stream */
  int32_t device;
} tensoracle_compare_operand;

typedef struct tensoracle_compare_options {
  size_t struct_size;
  /* With has_tolerance, an element is within tolerance if abs(c - r) <= atol + rtol * abs(r). */
  double atol, rtol;
  int32_t has_tolerance;
  /* Accepts two NaNs, or two infinities of one sign, at one index, and measures the other elements. */
  int32_t allow_matching_nonfinite;
  uint32_t threads; /* 0: all cores. The result does not depend on it. */
  int32_t portable; /* nonzero: the code for every CPU, not this CPU's vector instructions */
} tensoracle_compare_options;

typedef struct tensoracle_compare_element {
  int64_t index; /* in row-major order; -1 if there is no such element */
  double candidate, reference;
  /* The exact values of integers. Cast back to uint64_t for that type. */
  int64_t candidate_integer, reference_integer;
} tensoracle_compare_element;

typedef struct tensoracle_comparison {
  size_t struct_size;
  int64_t element_count;
  int64_t candidate_nonfinite_count, reference_nonfinite_count;
  int64_t matching_nonfinite_count; /* pairs that allow_matching_nonfinite accepted */
  /* Integers and booleans that differ, or floating elements outside the tolerance. It is -1 for floating
   * tensors without a tolerance or with a first_nonfinite, so 0 always means that the tensors agree. */
  int64_t mismatch_count;
  /* NaN for integers and booleans, if there is a first_nonfinite, or if a norm to divide by is zero. */
  double max_absolute_error, relative_l2_error, cosine_similarity;
  tensoracle_compare_element worst;          /* the first with the largest absolute error, unless that is 0 */
  tensoracle_compare_element first_mismatch; /* the first that mismatch_count counts */
  tensoracle_compare_element first_nonfinite; /* the first that was not accepted */
} tensoracle_comparison;

/* Compares two tensors of one non-empty shape, both floating, both integer or both boolean. Dense buffers can
 * be given as rank 1. `options` may be NULL. Set comparison->struct_size before the call. */
TENSORACLE_API tensoracle_status tensoracle_compare(const tensoracle_compare_operand* candidate,
                                                    const tensoracle_compare_operand* reference,
                                                    const int64_t* shape, size_t rank,
                                                    const tensoracle_compare_options* options,
                                                    tensoracle_comparison* comparison,
                                                    tensoracle_error** error);

#endif
