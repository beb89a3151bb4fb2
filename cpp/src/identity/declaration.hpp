// What a caller asks for, validated, with the environment's defaults filled in.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "signature/signature.hpp"
#include "store/layout.hpp"

namespace tensoracle::core {

struct Backend {
  std::string name;  // "tensorrt", "tensorrt_rtx" or "tensorrt_lean"
  std::string version;

  bool is_rtx() const { return name == "tensorrt_rtx"; }
  bool can_build() const { return name != "tensorrt_lean"; }
  // The lean runtime loads the full builder's plans, so it looks for them under the builder's name.
  std::string family() const { return is_rtx() ? name : "tensorrt"; }
};
Backend parse_backend(const Json& backend);

struct EngineDeclaration {
  std::string name;
  Json graph;  // "version" and "params": those that were given
  Json model;  // what else a front end knows to shape the engine, such as a module's tensors
  std::vector<std::string> weights, plugins, graph_files;
  std::vector<Profile> profiles;
  Json io;
  Json settings;
  std::vector<int> compute_capabilities;
  Backend backend;
  int device = -1;

  CacheLocation cache;
  bool force_rebuild = false, no_build = false, check_graph = false, will_load = false;
  std::string miss_reason;
  std::optional<double> lock_timeout;

  // Whether nothing was given to stand for the graph, so that the network which it defines does.
  bool by_network() const { return !graph.contains("version"); }
};

// A field that is null counts as left out.
EngineDeclaration parse_declaration(const char* source);

// Parses a JSON object from a caller, and drops its null fields.
Json parse_options(const char* source, const char* what);

// Refuses a field of `object` that is not in `known`. `what` names the object in the message.
void check_fields(const Json& object, const std::vector<std::string>& known, const std::string& what);

// Seconds from an environment variable, if it is set.
std::optional<double> environment_seconds(const char* name);

}  // namespace tensoracle::core
