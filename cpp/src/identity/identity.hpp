// The canonical document that names an engine, and its digest: the key.
#pragma once

#include <string>
#include <vector>

#include "identity/declaration.hpp"

namespace tensoracle::core {

struct ContentDigests {
  std::vector<std::string> weights, plugins, graph_files;
  std::string samples, network;
};

// What a plan is built for. With TensorRT this asks the GPU.
Json target_of(const Backend& backend, const Json& settings, const std::vector<int>& compute_capabilities,
               int device);

Json platform_identity();

// A setting at its default is left out, so that a later version can add one without changing existing keys.
Json make_identity(const EngineDeclaration& declaration, ContentDigests digests, Json target);

std::string key_of(const Json& identity);

// A key that leaves out the weights' values, the name and the samples: checkpoints of one model share it.
// `record` is the network's, without those values.
std::string structural_key(Json identity, const Json& record);

// One field in which two documents differ: {"inputs.ids.max", "(64, 256)", "(64, 512)"}.
struct Difference {
  std::string field, before, after;
};
std::vector<Difference> differences(const Json& before, const Json& after);

// "inputs.ids.max: (64, 256) -> (64, 512); ...", of a bounded length
std::string format_differences(const std::vector<Difference>& found);

}  // namespace tensoracle::core
