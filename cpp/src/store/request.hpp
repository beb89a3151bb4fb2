// From a declaration to a verified entry: look up; else lock, fetch or build, and save.
#pragma once

#include <memory>

#include "identity/network.hpp"
#include "identity/source_digest.hpp"
#include "platform/lock.hpp"
#include "store/entry.hpp"
#include "store/samples.hpp"
#include "weights/weights.hpp"

namespace tensoracle::core {

inline void check_callback(int result, const char* name) {
  if (result != 0) fail(TENSORACLE_CALLBACK_FAILED, "the ", name, " callback failed");
}

}  // namespace tensoracle::core

struct tensoracle_request {
  using Json = tensoracle::core::Json;
  using Entry = std::unique_ptr<tensoracle_entry>;

  explicit tensoracle_request(tensoracle::core::EngineDeclaration declared);

  tensoracle::core::Samples& samples();
  Entry resolve(const tensoracle_request_callbacks& callbacks);

  // These are for the callbacks.
  Json describe() const;
  void set_network(Json network);
  void add_reference(const tensoracle_binding* tensors, size_t count, const Json& rule);
  Json find_donors() const;
  // `donor` is the entry that the plan was refitted from, if it was.
  void set_plan(std::string_view plan, const tensoracle_entry* donor = nullptr);
  // `sections` has "program", and those that it names.
  void set_program(std::vector<tensoracle::core::Section> sections);
  void add_notes(Json notes);
  std::string timings_path(bool for_writing) const;

 private:
  enum class Phase { declaring, resolving, defining, building };

  void identify(const tensoracle_request_callbacks& callbacks);
  bool splits_products() const;
  Entry look_up();
  Entry adopt(const tensoracle_request_callbacks& callbacks);
  Entry obtain(const tensoracle_request_callbacks& callbacks);
  void take_lock(tensoracle::core::LockFile& lock, const tensoracle_request_callbacks& callbacks);
  std::string miss_reason() const;
  void run_graph(const tensoracle_request_callbacks& callbacks, Phase phase);
  const tensoracle::core::Network& defined_network(const tensoracle_request_callbacks& callbacks);
  std::vector<tensoracle::core::Profile> profiles() const;
  void check_buildable() const;
  void check_graph(const tensoracle_entry& entry, const tensoracle_request_callbacks& callbacks);
  Json make_header() const;
  void check_saveable() const;
  void save(Json header, std::vector<tensoracle::core::Section> sections);
  std::string path() const;
  std::string label() const;

  const tensoracle::core::EngineDeclaration declaration_;
  std::vector<tensoracle::core::WeightFile> weight_files_;
  const std::vector<std::string> plugin_files_, graph_files_;
  tensoracle::core::Samples samples_;
  Phase phase_ = Phase::declaring;

  std::vector<tensoracle::core::SourceDigest> weight_digests_, plugin_digests_, graph_digests_;
  Json identity_;
  std::string key_;
  // What the last look-up found wrong with files that bear the key.
  std::vector<std::string> damage_;
  // Why an entry of an earlier release was not adopted.
  std::string obstacle_;
  std::unique_ptr<tensoracle_weights> weights_;
  std::optional<tensoracle::core::Network> network_;
  // The network's record, if its digest is in the identity.
  Json record_;
  Json notes_ = Json::object();
  Entry built_;
  tensoracle_entry::Seconds seconds_;
  double build_start_ = 0;
};
