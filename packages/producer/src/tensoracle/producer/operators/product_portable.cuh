// A product for compute capability 8.0 and later. Each warp computes tiles of 32 rows by itself.
#pragma once

#include "product_problem.cuh"

constexpr int kWarpColumns = COLUMNS % 64 ? 32 : 64, kWarpTiles = COLUMNS / kWarpColumns;

struct Source {
  int image;
  Extent corner;

  // Null outside the image.
  __device__ const Half* pixel(const Problem& p, int tap) const {
    const unsigned x = corner.x + tap % p.taps.x, y = corner.y + tap / p.taps.x % p.taps.y;
    const unsigned z = corner.z + tap / p.taps.x / p.taps.y;
    if (image >= p.batch || x >= p.from.x || y >= p.from.y || z >= p.from.z) return nullptr;
    return p.x + (((1ll * image * p.from.z + z) * p.from.y + y) * p.from.x + x) * p.channels;
  }
};

// A sum may take its terms in any order, so a lane loads eight neighbours of both operands.
__device__ inline void add_terms(float (&sums)[2][kWarpColumns / 2], const uint4 (&x)[4], const Half* weights,
                                 long long terms) {
#pragma unroll
  for (int eighth = 0; eighth < kWarpColumns / 8; ++eighth) {
    const uint4 w = __ldg(reinterpret_cast<const uint4*>(weights + 8 * eighth * terms));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 &top = x[2 * half], &bottom = x[2 * half + 1];
      multiply_add(sums[half] + 4 * eighth, {top.x, bottom.x, top.y, bottom.y}, w.x, w.y);
      multiply_add(sums[half] + 4 * eighth, {top.z, bottom.z, top.w, bottom.w}, w.z, w.w);
    }
  }
}

__device__ inline void compute_tile(const Problem& p, unsigned first_row, int phase, int first_column) {
  const int lane = threadIdx.x % 32;
  Row rows[2][2];
  Source sources[4];
  float sums[2][kWarpColumns / 2];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const unsigned number = first_row + 8 * i + lane / 4, line = number / p.to.x, plane = line / p.to.y;
    const Extent at = {int(number % p.to.x), int(line % p.to.y), int(plane % p.to.z)};
    sources[i] = {int(plane / p.to.z), p.corner(at, phase)};
    rows[i / 2][i % 2] = p.row(sources[i].image, at, phase);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Addends<kWarpColumns / 2> addends;
    addends.load(p, rows[half], first_column);
    start_sums(sums[half], p, first_column);
    addends.add_to(sums[half]);
  }
  const long long terms = p.steps() * kStep;
  const Half* weights = p.weights + (phase * p.column_tiles() * COLUMNS + first_column + lane / 4) * terms;
#pragma unroll 1
  for (int tap = 0; tap < p.taps.x * p.taps.y * p.taps.z; ++tap, weights += p.channel_steps() * kStep) {
    const Half* pixels[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) pixels[i] = sources[i].pixel(p, tap);
#pragma unroll 1
    for (int start = 0; start < p.channels; start += 32) {
      const int channel = start + 8 * (lane % 4);
      uint4 x[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (pixels[i] && channel < p.channels)
          x[i] = __ldg(reinterpret_cast<const uint4*>(pixels[i] + channel));
      add_terms(sums, x, weights + channel, terms);
    }
  }
  store_sums(sums[0], p, rows[0], first_column);
  store_sums(sums[1], p, rows[1], first_column);
}

// A block's warps take the same weights, so that those come from its L1 cache.
__device__ inline void multiply(const Problem& p, Extent, void*) {
  const long long rows = 1ll * p.batch * p.to.z * p.to.y * p.to.x;
  const int across = p.column_tiles() * kWarpTiles,
            tiles = (rows + kThreads - 1) / kThreads * kPhases * across;
  for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const unsigned first_row = tile / (kPhases * across) * kThreads + threadIdx.x / 32 * 32;
    if (first_row < rows) compute_tile(p, first_row, tile / across % kPhases, tile % across * kWarpColumns);
  }
}
