#include "compare/kernels.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace tensoracle::core::compare {
namespace {

template <class Vector, class Counts>
struct Lanes {
  Vector error_squares{}, candidate_squares{}, reference_squares{}, products{}, max_error{};
  Counts outside{}, candidate_nonfinite{}, reference_nonfinite{}, matching_nonfinite{};

  void add_to(Sums<double>& sums) const {
    for (size_t lane = 0; lane < sizeof(Vector) / sizeof(double); ++lane) {
      sums.error_squares += error_squares[lane];
      sums.candidate_squares += candidate_squares[lane];
      sums.reference_squares += reference_squares[lane];
      sums.products += products[lane];
      sums.max_error = std::max<double>(sums.max_error, max_error[lane]);
      sums.outside += outside[lane];
      sums.candidate_nonfinite += candidate_nonfinite[lane];
      sums.reference_nonfinite += reference_nonfinite[lane];
      sums.matching_nonfinite += matching_nonfinite[lane];
    }
  }
};

// The compiler maps these to SSE2, to NEON or to scalar code.
using Double2 = double __attribute__((vector_size(16)));
using Long2 = decltype(Double2{} > Double2{});

Double2 magnitude(Double2 values) {
  return reinterpret_cast<Double2>(reinterpret_cast<Long2>(values) & INT64_MAX);
}

template <bool Masking>
Sums<double> portable_kernel(const void* candidate, const void* reference, size_t count, double atol,
                             double rtol) {
  Lanes<Double2, Long2> lanes;
  for (size_t at = 0; at < count; at += 2) {
    Double2 c, r;
    std::memcpy(&c, static_cast<const char*>(candidate) + at * 8, sizeof c);
    std::memcpy(&r, static_cast<const char*>(reference) + at * 8, sizeof r);
    if constexpr (Masking) {
      const Long2 bad_c = c * 0 != 0, bad_r = r * 0 != 0;
      lanes.candidate_nonfinite -= bad_c;
      lanes.reference_nonfinite -= bad_r;
      lanes.matching_nonfinite -= (bad_c & (c == r)) | ((c != c) & (r != r));
      c = reinterpret_cast<Double2>(reinterpret_cast<Long2>(c) & ~(bad_c | bad_r));
      r = reinterpret_cast<Double2>(reinterpret_cast<Long2>(r) & ~(bad_c | bad_r));
    }
    const Double2 error = magnitude(c - r);
    lanes.error_squares += error * error;
    lanes.candidate_squares += c * c;
    lanes.reference_squares += r * r;
    lanes.products += c * r;
    lanes.max_error = lanes.max_error > error ? lanes.max_error : error;
    lanes.outside -= error > atol + rtol * magnitude(r);
  }
  Sums<double> sums;
  lanes.add_to(sums);
  return sums;
}

#if defined(__x86_64__)
#define TENSORACLE_AVX2 __attribute__((target("avx2,fma,f16c")))

using Double4 = double __attribute__((vector_size(32)));
using Long4 = long long __attribute__((vector_size(32)));

// Elements `at` to `at + 3`.
template <tensoracle_dtype Type>
TENSORACLE_AVX2 inline __m256d load(const char* elements, size_t at) {
  if constexpr (Type == TENSORACLE_FLOAT64) {
    return _mm256_loadu_pd(reinterpret_cast<const double*>(elements + at * 8));
  } else if constexpr (Type == TENSORACLE_FLOAT32) {
    return _mm256_cvtps_pd(_mm_loadu_ps(reinterpret_cast<const float*>(elements + at * 4)));
  } else {
    const __m128i halves = _mm_loadu_si64(elements + at * 2);
    if constexpr (Type == TENSORACLE_FLOAT16) return _mm256_cvtps_pd(_mm_cvtph_ps(halves));
    return _mm256_cvtps_pd(_mm_castsi128_ps(_mm_unpacklo_epi16(_mm_setzero_si128(), halves)));
  }
}

template <tensoracle_dtype Candidate, tensoracle_dtype Reference, bool Masking>
TENSORACLE_AVX2 Sums<double> avx2_kernel(const void* candidate, const void* reference, size_t count,
                                         double atol, double rtol) {
  const __m256d sign = _mm256_set1_pd(-0.0), absolute = _mm256_set1_pd(atol), relative = _mm256_set1_pd(rtol);
  Lanes<Double4, Long4> lanes;
  for (size_t at = 0; at < count; at += 4) {
    __m256d c = load<Candidate>(static_cast<const char*>(candidate), at);
    __m256d r = load<Reference>(static_cast<const char*>(reference), at);
    if constexpr (Masking) {
      const __m256d infinity = _mm256_set1_pd(INFINITY);
      const __m256d bad_c = _mm256_cmp_pd(_mm256_andnot_pd(sign, c), infinity, _CMP_NLT_UQ);
      const __m256d bad_r = _mm256_cmp_pd(_mm256_andnot_pd(sign, r), infinity, _CMP_NLT_UQ);
      const __m256d bad = _mm256_or_pd(bad_c, bad_r);
      // Masks come in runs, so this branch is predictable.
      if (const int lanes_left_out = _mm256_movemask_pd(bad)) {
        const __m256d nans =
            _mm256_and_pd(_mm256_cmp_pd(c, c, _CMP_UNORD_Q), _mm256_cmp_pd(r, r, _CMP_UNORD_Q));
        const __m256d infinities = _mm256_and_pd(bad, _mm256_cmp_pd(c, r, _CMP_EQ_OQ));
        lanes.candidate_nonfinite -= _mm256_castpd_si256(bad_c);
        lanes.reference_nonfinite -= _mm256_castpd_si256(bad_r);
        lanes.matching_nonfinite -= _mm256_castpd_si256(_mm256_or_pd(nans, infinities));
        if (lanes_left_out == 0xf) continue;
        c = _mm256_andnot_pd(bad, c);
        r = _mm256_andnot_pd(bad, r);
      }
    }
    const __m256d error = _mm256_andnot_pd(sign, c - r);
    // Not fused: the limit must round as it does in NumPy.
    const __m256d limit = absolute + relative * _mm256_andnot_pd(sign, r);
    lanes.error_squares = _mm256_fmadd_pd(error, error, lanes.error_squares);
    lanes.candidate_squares = _mm256_fmadd_pd(c, c, lanes.candidate_squares);
    lanes.reference_squares = _mm256_fmadd_pd(r, r, lanes.reference_squares);
    lanes.products = _mm256_fmadd_pd(c, r, lanes.products);
    lanes.max_error = _mm256_max_pd(lanes.max_error, error);
    lanes.outside -= _mm256_castpd_si256(_mm256_cmp_pd(error, limit, _CMP_GT_OQ));
  }
  Sums<double> sums;
  lanes.add_to(sums);
  return sums;
}

template <tensoracle_dtype Candidate, tensoracle_dtype Reference>
constexpr Kernels kAvx2Pair{avx2_kernel<Candidate, Reference, false>,
                            avx2_kernel<Candidate, Reference, true>};
template <tensoracle_dtype Candidate>
constexpr Kernels kAvx2Row[] = {
    kAvx2Pair<Candidate, TENSORACLE_FLOAT16>, kAvx2Pair<Candidate, TENSORACLE_BFLOAT16>,
    kAvx2Pair<Candidate, TENSORACLE_FLOAT32>, kAvx2Pair<Candidate, TENSORACLE_FLOAT64>};
constexpr const Kernels* kAvx2[] = {kAvx2Row<TENSORACLE_FLOAT16>, kAvx2Row<TENSORACLE_BFLOAT16>,
                                    kAvx2Row<TENSORACLE_FLOAT32>, kAvx2Row<TENSORACLE_FLOAT64>};
#endif

}  // namespace

const Kernels* portable_kernels() {
  static constexpr Kernels kernels{portable_kernel<false>, portable_kernel<true>};
  return &kernels;
}

const Kernels* vector_kernels([[maybe_unused]] tensoracle_dtype candidate,
                              [[maybe_unused]] tensoracle_dtype reference) {
#if defined(__x86_64__)
  // Every CPU with these two also has F16C, which not every compiler can ask about.
  static const bool available = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const auto row = static_cast<size_t>(candidate - TENSORACLE_FLOAT16);
  const auto column = static_cast<size_t>(reference - TENSORACLE_FLOAT16);
  if (available && row < 4 && column < 4) return &kAvx2[row][column];
#endif
  return nullptr;
}

}  // namespace tensoracle::core::compare
