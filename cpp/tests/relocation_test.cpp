#include "execution/graphs/relocation.hpp"

#include <functional>

#include "check.hpp"

using namespace tensoracle::core;

namespace {

constexpr uint64_t kWeights = 0x7000'0000'0000;
const std::vector<size_t> kSizes = {1024, 512};
using Nodes = std::function<std::vector<NodeImage>(uint64_t x, uint64_t y)>;

// `y` starts where `x` ends in two of the three captures.
auto relocations_of(const Nodes& nodes, const std::vector<size_t>& sizes = kSizes) {
  std::vector<GraphImage> captures;
  for (const auto& [x, y] : {std::pair<uint64_t, uint64_t>{0x7f00'0000'0000, 0x7f00'0000'0400},
                             {0x7f00'0000'0100, 0x7f00'0000'0700},
                             {0x7e00'0000'0000, 0x7e00'0000'0400}}) {
    captures.push_back({{reinterpret_cast<void*>(x), reinterpret_cast<void*>(y)}, nodes(x, y)});
  }
  return find_relocations(captures, sizes);
}

using List = std::vector<NodeImage>;

}  // namespace

TEST(addresses_are_found_at_the_start_the_middle_and_the_end_of_a_tensor) {
  const auto found = relocations_of([](uint64_t x, uint64_t y) {
    return List{{{1}, {kWeights, x, x + 1024}}, {{2}, {kWeights}}, {{3}, {y + 64, 7, y}}};
  });
  std::vector<std::vector<uint64_t>> listed;
  for (const Relocation& each : found.value())
    listed.push_back({each.node, each.word, each.tensor, each.offset});
  CHECK(listed == decltype(listed){{0, 1, 0, 0}, {0, 2, 0, 1024}, {2, 0, 1, 64}, {2, 2, 1, 0}});
}

TEST(an_argument_that_is_derived_from_an_address_is_not_explained) {
  CHECK(!relocations_of([](uint64_t x, uint64_t y) { return List{{{1}, {x, y, x >> 4}}}; }));
  CHECK(!relocations_of([](uint64_t x, uint64_t y) { return List{{{1}, {x, y, x >> 32}}}; }));
  CHECK(!relocations_of([](uint64_t x, uint64_t y) { return List{{{1}, {x, y, y - x}}}; }));
  CHECK(!relocations_of([](uint64_t x, uint64_t y) { return List{{{1}, {x, y, x - 8}}}; }));
  CHECK(!relocations_of([](uint64_t x, uint64_t y) { return List{{{1}, {x, y, y + 513}}}; }));
}

TEST(a_graph_whose_nodes_depend_on_the_addresses_is_not_movable) {
  CHECK(!relocations_of([](uint64_t x, uint64_t y) { return List{{{x % 512}, {x, y}}}; }));
  CHECK(!relocations_of([](uint64_t x, uint64_t y) { return List{{{1}, {x, y}}, {{2, y}, {}}}; }));
  CHECK(!relocations_of([](uint64_t x, uint64_t y) { return List(x % 512 ? 1 : 2, {{1}, {x, y}}); }));
}

TEST(only_an_empty_tensor_may_be_absent_from_the_arguments) {
  const Nodes only_x = [](uint64_t x, uint64_t) { return List{{{1}, {x}}}; };
  CHECK(!relocations_of(only_x));
  CHECK(relocations_of(only_x, {1024, 0}));
}
