// Hopper's tensor memory accelerator (TMA), and the barriers that its copies complete on.
#pragma once

#include "halves.cuh"

// A panel is a matrix in shared memory with rows of 64 halves. The 16-byte pieces of row r are swizzled:
// piece p lies at p ^ (r % 8). It starts at a multiple of 1,024 bytes.
constexpr int kPanelColumns = 64, kPanelRowBytes = 128;

__device__ inline unsigned place_in_panel(int row, int piece) {
  return row * kPanelRowBytes + ((piece ^ row) % 8) * 16;
}

struct Barrier {
  unsigned long long state;

  __device__ void start(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }
  // Until the phase of that parity has ended. On a new barrier, parity 1 has.
  __device__ void wait(unsigned parity) {
    asm volatile(
        "{ .reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra again; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// A place in a ring of buffers, with the parity of the lap.
template <int kStages>
struct Ring {
  unsigned stage = 0, parity = 0;

  __device__ void advance() {
    if (++stage < kStages) return;
    stage = 0;
    parity ^= 1;
  }
};

// Lets TMA and wgmma see this thread's earlier writes to shared memory.
__device__ inline void publish_shared_writes() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Four axes of halves. The first is contiguous, and the others' steps are multiples of 8 elements.
struct Strided {
  const Half* data;
  int sizes[4];
  long long steps[3];
};

struct alignas(128) TensorMap {
  unsigned words[32];
};

#define SET_IN_MAP(field, type, operands) \
  "tensormap.replace.tile." field ".shared::cta.b1024." type " [%0], " operands ";\n"

template <int kAxis>
__device__ inline void describe_axis(unsigned map, const Strided& tensor, int box) {
  asm volatile(SET_IN_MAP("box_dim", "b32", "%1, %2") SET_IN_MAP("global_dim", "b32", "%1, %3")
                   SET_IN_MAP("element_stride", "b32", "%1, 1")::"r"(map),
               "n"(kAxis), "r"(box), "r"(tensor.sizes[kAxis])
               : "memory");
  if constexpr (kAxis > 0) {
    asm volatile(SET_IN_MAP("global_stride", "b64", "%1, %2")::"r"(map), "n"(kAxis - 1),
                 "l"(tensor.steps[kAxis - 1] * 2)
                 : "memory");
  }
}

// One warp writes `map`, in global memory. `draft` is in shared memory, and one thread calls `describe` with
// its address. A launch takes only numbers and addresses, so no map can come from the host.
template <int kRank, class Describe>
__device__ inline void write_map(TensorMap* map, TensorMap* draft, const Half* data, Describe describe) {
  const unsigned lane = threadIdx.x % 32, address = shared_address(draft);
  draft->words[lane] = 0;
  __syncwarp();
  if (lane == 0) {
    // 16-bit elements; the 128-byte swizzle; zeros beyond the edges.
    asm volatile(SET_IN_MAP("global_address", "b64", "%1") SET_IN_MAP("rank", "b32", "%2") SET_IN_MAP(
                     "elemtype", "b32", "1") SET_IN_MAP("interleave_layout", "b32", "0")
                     SET_IN_MAP("swizzle_mode", "b32", "3") SET_IN_MAP("fill_mode", "b32", "0")::"r"(address),
                 "l"(data), "n"(kRank - 1)
                 : "memory");
    describe(address);
  }
  __syncwarp();
  asm volatile(
      "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%0], [%1], "
      "128;\n"
      "fence.proxy.tensormap::generic.acquire.gpu [%0], 128;\n"
      "cp.async.bulk.commit_group;\n"
      "cp.async.bulk.wait_group.read 0;" ::"l"(map),
      "r"(address)
      : "memory");
}

// For copies of panels of `rows` rows.
__device__ inline void make_map(TensorMap* map, TensorMap* draft, const Strided& tensor, int rows) {
  write_map<4>(map, draft, tensor.data, [&](unsigned address) {
    describe_axis<0>(address, tensor, kPanelColumns);
    describe_axis<1>(address, tensor, rows);
    describe_axis<2>(address, tensor, 1);
    describe_axis<3>(address, tensor, 1);
  });
}

// `at` is the first element's place on each axis.
__device__ inline void load_panel(unsigned panel, const TensorMap* map, int4 at, Barrier& loaded) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.tile.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(panel),
      "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(shared_address(&loaded))
      : "memory");
}

// What lies beyond the tensor's edges is left out. A branch in place of `stores` would make the warp diverge.
__device__ inline void store_panel(unsigned panel, const TensorMap* map, int4 at, bool stores) {
  asm volatile(
      "{ .reg .pred stores; setp.ne.b32 stores, %6, 0;\n"
      "@stores cp.async.bulk.tensor.4d.global.shared::cta.tile.bulk_group [%1, {%2, %3, %4, %5}], [%0];\n"
      "cp.async.bulk.commit_group; }" ::"r"(panel),
      "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(int{stores})
      : "memory");
}

// Until this thread's stores have read their panels.
__device__ inline void await_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// The reverse of load_matrices.
__device__ inline void store_matrices(unsigned row, const HalfPair (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row), "r"(from[0]),
               "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}
