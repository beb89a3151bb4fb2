#include "execution/graphs/dependent_launches.hpp"

#include <string>

#include "check.hpp"

namespace {

// A line of kernels, with one letter for each edge: P for a programmatic one, and o for an ordinary one.
// The result has i for each that is idle.
std::string with_idle_marked(std::string line) {
  std::vector<tensoracle::core::GraphEdge> edges;
  // The driver lists edges in no particular order.
  for (size_t place = line.size(); place-- > 0;) {
    CUgraphEdgeData data{};
    if (line[place] == 'P') {
      data.type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
      data.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
    }
    edges.push_back(
        {reinterpret_cast<CUgraphNode>(&line[place]), reinterpret_cast<CUgraphNode>(&line[place] + 1), data});
  }
  for (const auto& edge : tensoracle::core::idle_edges(edges)) *reinterpret_cast<char*>(edge.from) = 'i';
  return line;
}

}  // namespace

TEST(only_the_first_of_several_programmatic_edges_in_a_row_is_idle) {
  CHECK(with_idle_marked("PooPoPPPo") == "iooioiPPo");
  CHECK(with_idle_marked("ooo") == "ooo");
  CHECK(with_idle_marked("").empty());
}
