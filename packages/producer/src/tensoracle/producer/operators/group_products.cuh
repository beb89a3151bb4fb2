// Hopper's asynchronous matrix products (wgmma), which a group of four warps computes together.
//
// Each warp holds 16 rows of the sums. Of those, lane l has sums[4 * j + 2 * r + e] at row l / 4 + 8 * r and
// column 8 * j + 2 * (l % 4) + e, as mma.sync has.
#pragma once

#include "tensor_copies.cuh"

// Describes a matrix that starts at `address` in a panel. A transposed one goes on in the next panel.
__device__ inline unsigned long long matrix_at(unsigned address, unsigned panel_bytes = 16) {
  constexpr unsigned long long kSwizzled = 1ull << 62, kEightRows = 8 * kPanelRowBytes / 16;
  return kSwizzled | kEightRows << 32 | (panel_bytes / 16 << 16 | address / 16);
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until only the last `kPending` committed groups may still run.
template <int kPending>
__device__ inline void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of these registers across a product that is under way.
template <int kCount>
__device__ inline void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// sums [64, N] = a [64, 16] @ b [N, 16]^T, plus the sums so far if `adds`. Both are in shared memory.
template <int N>
__device__ void product_of_rows(float* sums, unsigned long long a, unsigned long long b, int adds);

// sums [64, N] += a [64, 16] @ b [16, N], with a in registers.
template <int N>
__device__ void add_product(float* sums, const HalfPair* a, unsigned long long b);

// An instruction names each register, and inline assembly numbers them.
// clang-format off
#define EIGHT_SUMS(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), \
                      "+f"(sums[i + 4]), "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define SUMS_16 EIGHT_SUMS(0)
#define SUMS_32 SUMS_16, EIGHT_SUMS(8)
#define SUMS_48 SUMS_32, EIGHT_SUMS(16)
#define SUMS_64 SUMS_48, EIGHT_SUMS(24)
#define SUMS_80 SUMS_64, EIGHT_SUMS(32)
#define SUMS_96 SUMS_80, EIGHT_SUMS(40)
#define SUMS_112 SUMS_96, EIGHT_SUMS(48)
#define SUMS_128 SUMS_112, EIGHT_SUMS(56)
#define SUMS_160 SUMS_128, EIGHT_SUMS(64), EIGHT_SUMS(72)
#define SUMS_192 SUMS_160, EIGHT_SUMS(80), EIGHT_SUMS(88)
#define SUMS_256 SUMS_192, EIGHT_SUMS(96), EIGHT_SUMS(104), EIGHT_SUMS(112), EIGHT_SUMS(120)
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_48 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_64 NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_80 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_96 NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_112 NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_128 NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_160 NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_192 NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_224 NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define NAMES_256 NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define WGMMA(N) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." HALF_NAME "." HALF_NAME " {" NAMES_##N "}, "

#define DEFINE_PRODUCTS(N, n0, n1, n2, n3, n4)                                                              \
  template <>                                                                                               \
  __device__ inline void product_of_rows<N>(float* sums, unsigned long long a, unsigned long long b,        \
                                            int adds) {                                                     \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %" #n2 ", 0;\n"                                      \
                 WGMMA(N) "%" #n0 ", %" #n1 ", adds, 1, 1, 0, 0; }" : SUMS_##N : "l"(a), "l"(b), "r"(adds)); \
  }                                                                                                         \
  template <>                                                                                               \
  __device__ inline void add_product<N>(float* sums, const HalfPair* a, unsigned long long b) {             \
    asm volatile(WGMMA(N) "{%" #n0 ", %" #n1 ", %" #n2 ", %" #n3 "}, %" #n4 ", 1, 1, 1, 1;"                 \
                 : SUMS_##N : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                          \
  }
// clang-format on

DEFINE_PRODUCTS(16, 8, 9, 10, 11, 12)
DEFINE_PRODUCTS(32, 16, 17, 18, 19, 20)
DEFINE_PRODUCTS(48, 24, 25, 26, 27, 28)
DEFINE_PRODUCTS(64, 32, 33, 34, 35, 36)
DEFINE_PRODUCTS(80, 40, 41, 42, 43, 44)
DEFINE_PRODUCTS(96, 48, 49, 50, 51, 52)
DEFINE_PRODUCTS(112, 56, 57, 58, 59, 60)
DEFINE_PRODUCTS(128, 64, 65, 66, 67, 68)
DEFINE_PRODUCTS(160, 80, 81, 82, 83, 84)
DEFINE_PRODUCTS(192, 96, 97, 98, 99, 100)
DEFINE_PRODUCTS(256, 128, 129, 130, 131, 132)
