// Programmatic dependent launch: a kernel may start once the one before it signals, and waits later for
// its results. In a CUDA graph that is an edge of the programmatic type.
//
// TensorRT-RTX launches each product and convolution so, whatever comes before it. Only those kernels
// signal early. Behind any other the edge is idle, and takes longer than an ordinary one.
#pragma once

#include <vector>

#include "cuda/driver.hpp"

namespace tensoracle::core {

struct GraphEdge {
  CUgraphNode from, to;
  CUgraphEdgeData data;
};

// The programmatic edges from a kernel that no such edge leads to.
std::vector<GraphEdge> idle_edges(const std::vector<GraphEdge>& edges);

// Makes them ordinary edges. Those order more strictly, so no answer can change. Do not use the launch-order
// port in their place: it slows some models by a tenth, and on all of a graph's edges it gives wrong answers.
void make_idle_edges_ordinary(CUgraph graph);

}  // namespace tensoracle::core
