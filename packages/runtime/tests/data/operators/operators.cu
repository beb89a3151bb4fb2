extern "C" __global__ void scale(float* y, const float* x, int columns, float factor) {
  for (int column = threadIdx.x; column < columns; column += blockDim.x)
    y[blockIdx.x * columns + column] = x[blockIdx.x * columns + column] * factor;
}

// Each element is the variant's number.
template <int Number>
__global__ void variant(int* y, int size) {
  if (threadIdx.x < size) y[threadIdx.x] = Number;
}

extern "C" __global__ void add_rows(float* total, int* counts, const float* rows, const long long* places,
                                    int columns, int bins) {
  const long long place = places[blockIdx.x];
  for (int column = threadIdx.x; column < columns; column += blockDim.x)
    atomicAdd(total + place * columns + column, rows[blockIdx.x * columns + column]);
  if (threadIdx.x == 0) atomicAdd(counts + place % bins, 1);
}
