// y = activation(x @ weights^T + bias + addend), for a linear layer or a convolution with the channels last.
//
// The sums and the activation are in fp32. product.py declares the operands and sets the macros.
#if HOPPER
#include "product_hopper.cuh"
#else
#include "product_portable.cuh"
#endif

#define EXTENT(name) int name##_x, int name##_y, int name##_z
#define GIVEN(name) \
  Extent { name##_x, name##_y, name##_z }

extern "C" __global__ void __launch_bounds__(kThreads, 1)
#if HOPPER && PAIRS
    __cluster_dims__(2)
#endif
        product(Half* y, void* maps, const Half* x, const Half* weights, const float* bias,
#if ADDEND
                const Half* addend,
#endif
#if ACTIVATION == 2
                float slope, float bend, float twist,
#endif
#if IMAGES
                int batch, EXTENT(from), EXTENT(to), EXTENT(taps), EXTENT(stride), EXTENT(pad), EXTENT(box),
#else
            int rows,
#endif
                int channels, int columns) {
#if IMAGES
  Problem p = {y,       x,           weights,   nullptr,     bias,          batch,     channels,
               columns, GIVEN(from), GIVEN(to), GIVEN(taps), GIVEN(stride), GIVEN(pad)};
  const Extent box = GIVEN(box);
#else
  const Extent line = {rows, 1, 1}, ones = {1, 1, 1}, box = {};
  Problem p = {y, x, weights, nullptr, bias, 1, channels, columns, line, line, ones, ones, {}};
#endif
#if ADDEND
  p.addend = addend;
#endif
#if ACTIVATION == 2
  p.slope = slope * kLog2E;
  p.bend = bend * kLog2E;
  p.twist = twist * kLog2E;
#endif
  multiply(p, box, maps);
}
