// Combines each row of updates with a row of a table, as ONNX's scatters do with a reduction. One thread
// takes one element, and atomics settle collisions. So a float sum's last digits depend on their order, as in
// PyTorch.

// In the order of the converter's list.
enum Reduction { kAdd, kMul, kMax, kMin };

__device__ void add_to(float* target, float update) { atomicAdd(target, update); }
__device__ void add_to(int* target, int update) { atomicAdd(target, update); }
__device__ void add_to(long long* target, long long update) {
  atomicAdd(reinterpret_cast<unsigned long long*>(target), static_cast<unsigned long long>(update));
}

// A NaN on either side gives NaN.
template <class Element>
__device__ Element combined(Element present, Element update, int reduction) {
  if (reduction == kMul) return present * update;
  const bool wins = reduction == kMax ? update > present : update < present;
  return wins || update != update ? update : present;
}

// `Bits` is the unsigned integer of the same size. A row outside the table is skipped.
template <class Element, class Bits>
__global__ void __launch_bounds__(256)
    scatter_rows(Element* y, const Element* table, const long long* rows, const Element* updates,
                 long long height, long long width, long long count, int reduction) {
  const long long index = static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= count * width) return;
  const long long row = rows[index / width];
  if (row < 0 || row >= height) return;
  Element* target = y + row * width + index % width;
  const Element update = updates[index];
  if (reduction == kAdd) return add_to(target, update);

  union Either {
    Element element;
    Bits bits;
  };
  Either present, wanted;
  present.element = *target;
  while (true) {
    wanted.element = combined(present.element, update, reduction);
    if (wanted.bits == present.bits) return;
    const Bits found = atomicCAS(reinterpret_cast<Bits*>(target), present.bits, wanted.bits);
    if (found == present.bits) return;
    present.bits = found;
  }
}
