// Eight halves, which a thread loads or stores at once, and the sigmoid of the activations that follow.
#pragma once

#include "halves.cuh"

constexpr float kLog2E = 1.4426950409f;

__device__ inline uint4 pack_eight(const float (&from)[8]) {
  return {pack(from[0], from[1]), pack(from[2], from[3]), pack(from[4], from[5]), pack(from[6], from[7])};
}

// sigmoid(x), from x * log2(e).
__device__ inline float sigmoid_of_bits(float bits) {
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(-bits));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + power));
  return result;
}
