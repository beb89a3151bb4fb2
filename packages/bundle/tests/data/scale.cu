// The source of bundle_v1.
template <int Width>
__global__ void scale(float* y, float factor, int n) {
  y = static_cast<float*>(__builtin_assume_aligned(y, 4 * Width));
  const int first = 4 * (blockIdx.x * blockDim.x + threadIdx.x);
  for (int i = first; i < first + 4; ++i) {
    if ((Width == 4 ? first : i) < n) y[i] *= factor;
  }
}
