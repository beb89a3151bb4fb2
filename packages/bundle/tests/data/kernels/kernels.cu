#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "index.cuh"

// Each thread takes four elements. `used` tells the tests which variant ran.
template <bool Vectorised>
__global__ void scale(float* y, float factor, int n, int* used) {
  const long long first = 4 * global_index();
  if (first == 0 && used) *used = Vectorised ? 4 : 1;
  if (first >= n) return;
  if constexpr (Vectorised) {
    float4& v = *reinterpret_cast<float4*>(y + first);
    v = {v.x * factor, v.y * factor, v.z * factor, v.w * factor};
  } else {
    for (long long i = first; i < first + 4 && i < n; ++i) y[i] *= factor;
  }
}

extern "C" __global__ void __launch_bounds__(512)
    bias(__nv_bfloat16* y, const __nv_bfloat16* b, unsigned long long n, int columns) {
  const unsigned long long i = global_index();
  if (i < n) y[i] = __float2bfloat16(__bfloat162float(y[i]) + __bfloat162float(b[i % columns]));
}

extern "C" __global__ void echo(double* reals, long long* integers, bool flag, signed char a, unsigned char b, short c,
                                unsigned short d, int e, unsigned f, long long g, unsigned long long h, half i,
                                __nv_bfloat16 j, float k, double l, const __nv_fp8_e4m3* m) {
  const long long whole[] = {flag, a, b, c, d, e, f, g, static_cast<long long>(h)};
  const double real[] = {__half2float(i), __bfloat162float(j), k, l, static_cast<float>(*m)};
  for (int at = 0; at < 9; ++at) integers[at] = whole[at];
  for (int at = 0; at < 5; ++at) reals[at] = real[at];
}

// Writes each thread's (x, y, z) at out[z][y][x].
extern "C" __global__ void coordinates(int* out) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  const int z = blockIdx.z * blockDim.z + threadIdx.z;
  out[(z * gridDim.y * blockDim.y + y) * gridDim.x * blockDim.x + x] = x + 100 * y + 10000 * z;
}

// One block reverses an array through dynamic shared memory.
extern "C" __global__ void reverse(float* y, int n) {
  extern __shared__ float staged[];
  for (int i = threadIdx.x; i < n; i += blockDim.x) staged[i] = y[i];
  __syncthreads();
  for (int i = threadIdx.x; i < n; i += blockDim.x) y[i] = staged[n - 1 - i];
}
