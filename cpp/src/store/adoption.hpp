// Entries that an earlier release stored under a key which is no longer made. Its identity had a graph's
// source in place of the network, and left out the attributes of a dataclass's class.
//
// Such an entry is served where it is, under its own key, if its record shows the network that is asked for.
// A side file remembers that, so that the weights are read for the comparison only once, and so that the
// entry cannot go on to stand for another network that its record does not tell apart.
#pragma once

#include <functional>
#include <memory>

#include "identity/network.hpp"
#include "store/entry.hpp"

namespace tensoracle::core {

struct Adoption {
  std::unique_ptr<tensoracle_entry> entry;
  // Without an entry: why the last one that came into question was not taken, if there was one.
  std::string obstacle;
};

// Whether an earlier release would have given this engine another key.
bool had_another_key(const Json& identity);

// `network()` defines the network if that has not been done; it is null if the backend cannot.
Adoption adopt(const EngineDeclaration& declaration, const Json& identity,
               const std::function<const Network*()>& network);

}  // namespace tensoracle::core
