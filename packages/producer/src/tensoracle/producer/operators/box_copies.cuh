// TMA copies of boxes with any number of axes, also into both blocks of a cluster.
#pragma once

#include "tensor_copies.cuh"

// A contiguous tensor of halves, innermost axis first. A box takes `counts` elements that lie `strides`
// apart.
template <int kRank>
struct Boxes {
  const Half* data;
  int sizes[kRank], counts[kRank], strides[kRank];
};

template <int kAxis, int kRank>
__device__ inline void describe_axes(unsigned map, const Boxes<kRank>& boxes, long long bytes) {
  asm volatile(SET_IN_MAP("box_dim", "b32", "%1, %2") SET_IN_MAP("global_dim", "b32", "%1, %3")
                   SET_IN_MAP("element_stride", "b32", "%1, %4")::"r"(map),
               "n"(kAxis), "r"(boxes.counts[kAxis] * boxes.strides[kAxis]), "r"(boxes.sizes[kAxis]),
               "r"(boxes.strides[kAxis])
               : "memory");
  if constexpr (kAxis + 1 < kRank) {
    bytes *= boxes.sizes[kAxis];
    asm volatile(SET_IN_MAP("global_stride", "b64", "%1, %2")::"r"(map), "n"(kAxis), "l"(bytes) : "memory");
    describe_axes<kAxis + 1>(map, boxes, bytes);
  }
}

template <int kRank>
__device__ inline void make_map(TensorMap* map, TensorMap* draft, const Boxes<kRank>& boxes) {
  write_map<kRank>(map, draft, boxes.data,
                   [&](unsigned address) { describe_axes<0>(address, boxes, sizeof(Half)); });
}

#define LOAD_BOX(axes) \
  "cp.async.bulk.tensor." axes ".shared::cluster.global.tile.mbarrier::complete_tx::bytes"

__device__ inline void load_box(unsigned panel, const TensorMap* map, const int (&at)[5], Barrier& loaded) {
  asm volatile(LOAD_BOX("5d") " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(panel), "l"(map), "r"(at[0]),
               "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(shared_address(&loaded))
               : "memory");
}

// Of a matrix. With two blocks, each gets the rows at the same place, and on its own barrier.
template <int kBlocks>
__device__ inline void load_rows(unsigned panel, const TensorMap* map, int column, int row, Barrier& loaded) {
  if constexpr (kBlocks == 1) {
    asm volatile(LOAD_BOX("2d") " [%0], [%1, {%2, %3}], [%4];" ::"r"(panel), "l"(map), "r"(column), "r"(row),
                 "r"(shared_address(&loaded))
                 : "memory");
  } else {
    asm volatile(LOAD_BOX("2d") ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(panel), "l"(map),
                 "r"(column), "r"(row), "r"(shared_address(&loaded)), "h"(Half{3})
                 : "memory");
  }
}

// At that block's copy of the barrier.
__device__ inline void arrive_in_cluster(Barrier& barrier, int block, bool arrives) {
  asm volatile(
      "{ .reg .pred arrives; .reg .b32 there; setp.ne.b32 arrives, %2, 0;\n"
      "mapa.shared::cluster.u32 there, %0, %1;\n"
      "@arrives mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(shared_address(&barrier)),
      "r"(block), "r"(int{arrives})
      : "memory");
}

// For all threads of the cluster. Afterwards each sees the barriers that the others have started.
__device__ inline void meet_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::: "memory");
  __syncthreads();
  asm volatile("barrier.cluster.wait;" ::: "memory");
}

__device__ inline void leave_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}
