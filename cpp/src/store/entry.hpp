// A verified engine file, where it came from, and its side files.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "identity/declaration.hpp"
#include "store/engine_file.hpp"
#include "tensoracle/c/store.h"

namespace tensoracle::core {
struct Program;
}

struct tensoracle_entry {
  using Json = tensoracle::core::Json;

  // Maps and verifies the file.
  tensoracle_entry(const std::string& file_path, tensoracle::core::CacheLocation location);
  // An engine that could not be saved.
  tensoracle_entry(std::vector<char> content, tensoracle::core::CacheLocation location);
  // Stands for a bare plan. `query` is that of tensoracle_entry_open.
  tensoracle_entry(const std::string& plan_path, tensoracle::core::CacheLocation location, const Json& query);

  bool is_bare() const { return identity().contains("bare_plan"); }
  bool is_rtx() const { return identity().at("backend").at("name") == "tensorrt_rtx"; }
  bool is_program() const { return file.has_section("program"); }
  const Json& identity() const { return file.header().at("identity"); }
  std::string name() const { return identity().at("name"); }
  std::string key() const { return file.header().at("key"); }

  // Its program, validated. It points into the file.
  std::shared_ptr<const tensoracle::core::Program> program() const;
  // The same. Throws TENSORACLE_INCOMPATIBLE_ENGINE if one of its kernels has no code for `device`.
  std::shared_ptr<const tensoracle::core::Program> program_for(int device) const;

  void record_use() const;
  // Checks the loaded engine's description against `io`, records the time of use, and lets go of the plan's
  // pages.
  void note_loaded(const Json& description, const char* io);

  // A side file for `device`: the one in the writable cache, else the one beside the engine.
  std::optional<tensoracle::core::EngineFile> read_side(const char* kind, int device) const;
  // Beside the engine, unless that is in a layer or cannot be written; then in the writable cache. A bare
  // plan's are always there, under its digest.
  void write_side(const char* kind, int device, Json facts, std::string_view data) const;

  tensoracle::core::CacheLocation cache;
  std::string path;  // empty if it was not saved
  tensoracle::core::File source;
  tensoracle::core::EngineFile file;

  bool built = false;
  std::string reason = "loaded";
  struct Seconds {
    double hashing = 0, waiting = 0, building = 0, verifying = 0;
  } seconds;
  // The libraries that the caller declared. Otherwise they are looked for by digest.
  std::optional<std::vector<std::string>> declared_plugins;

 private:
  bool in_layer() const;
  std::pair<std::string, std::string> side_paths(const char* kind, int device) const;
};

namespace tensoracle::core {

// Why `backend` cannot load an engine of this identity on `device`; empty if it can.
std::string incompatibility(const Json& identity, const Backend& backend, int device);

// Stands for `key` under the conditions that a side file depends on: the GPU's kind, the driver and TF32.
std::string side_tag(const std::string& key, int device);

// Warns if the engine was asked to avoid TF32, and was built without splitting its products.
void warn_if_tf32_is_forced(const tensoracle_entry& entry);

}  // namespace tensoracle::core
