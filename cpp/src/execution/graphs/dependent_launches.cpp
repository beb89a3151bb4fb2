#include "execution/graphs/dependent_launches.hpp"

#include <algorithm>
#include <iterator>
#include <set>

namespace tensoracle::core {
namespace {

bool is_programmatic(const GraphEdge& edge) {
  return edge.data.type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
}

std::vector<GraphEdge> edges_of(CUgraph graph) {
  size_t count = 0;
  // Edges have had types since CUDA 12.3.
  if (TENSORACLE_CUDA_OPTIONAL(cuGraphGetEdges))
    TENSORACLE_CUDA(cuGraphGetEdges, graph, nullptr, nullptr, nullptr, &count);
  std::vector<CUgraphNode> from(count), to(count);
  std::vector<CUgraphEdgeData> data(count);
  if (count) TENSORACLE_CUDA(cuGraphGetEdges, graph, from.data(), to.data(), data.data(), &count);
  std::vector<GraphEdge> edges;
  for (size_t index = 0; index < count; ++index) edges.push_back({from[index], to[index], data[index]});
  return edges;
}

}  // namespace

std::vector<GraphEdge> idle_edges(const std::vector<GraphEdge>& edges) {
  std::set<CUgraphNode> signalling;
  for (const GraphEdge& edge : edges) {
    if (is_programmatic(edge)) signalling.insert(edge.to);
  }
  std::vector<GraphEdge> idle;
  std::copy_if(edges.begin(), edges.end(), std::back_inserter(idle),
               [&](const GraphEdge& edge) { return is_programmatic(edge) && !signalling.count(edge.from); });
  return idle;
}

void make_idle_edges_ordinary(CUgraph graph) {
  for (const GraphEdge& edge : idle_edges(edges_of(graph))) {
    TENSORACLE_CUDA(cuGraphRemoveDependencies, graph, &edge.from, &edge.to, &edge.data, 1);
    TENSORACLE_CUDA(cuGraphAddDependencies, graph, &edge.from, &edge.to, nullptr, 1);
  }
}

}  // namespace tensoracle::core
