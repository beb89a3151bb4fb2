// From a declaration to a verified entry: look up; else lock, fetch or build, and save.
#pragma once

#include <memory>

#include "identity/source_digest.hpp"
#include "platform/lock.hpp"
#include "store/entry.hpp"
#include "store/samples.hpp"
#include "weights/weights.hpp"

struct tensoracle_request {
  using Json = tensoracle::core::Json;
  using Entry = std::unique_ptr<tensoracle_entry>;

  explicit tensoracle_request(tensoracle::core::EngineDeclaration declared);

  tensoracle::core::Samples& samples();
  Entry resolve(const tensoracle_request_callbacks& callbacks);

  // These are for the callbacks.
  Json describe() const;
  void set_network(Json network);
  void set_plan(std::string_view plan);
  std::string timings_path(bool for_writing) const;

 private:
  enum class Phase { declaring, resolving, checking, building };

  void identify();
  Entry look_up();
  Entry obtain(const tensoracle_request_callbacks& callbacks);
  void take_lock(tensoracle::core::LockFile& lock, const tensoracle_request_callbacks& callbacks);
  std::string miss_reason() const;
  void run_graph(const tensoracle_request_callbacks& callbacks, Phase phase);
  void check_graph(const tensoracle_entry& entry, const tensoracle_request_callbacks& callbacks);
  Json make_header() const;
  std::string path() const;
  std::string label() const;

  const tensoracle::core::EngineDeclaration declaration_;
  const std::vector<tensoracle::core::WeightFile> weight_files_;
  const std::vector<tensoracle::core::File> plugin_files_, graph_files_;
  tensoracle::core::Samples samples_;
  Phase phase_ = Phase::declaring;

  std::vector<tensoracle::core::SourceDigest> weight_digests_, plugin_digests_, graph_digests_;
  Json identity_, network_;
  std::string key_;
  // What the last look-up found wrong with files that bear the key.
  std::vector<std::string> damage_;
  std::unique_ptr<tensoracle_weights> weights_;
  Entry built_;
  tensoracle_entry::Seconds seconds_;
  double build_start_ = 0;
};
