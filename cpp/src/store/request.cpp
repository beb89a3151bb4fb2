#include "store/request.hpp"

#include <thread>

#include "abi/log.hpp"
#include "cuda/device.hpp"
#include "identity/identity.hpp"
#include "platform/folder.hpp"
#include "platform/process.hpp"
#include "signature/declared_io.hpp"
#include "store/adoption.hpp"
#include "store/build_notes.hpp"
#include "store/fingerprint.hpp"
#include "store/heartbeat.hpp"
#include "store/row_matching.hpp"
#include "store/search.hpp"

using namespace tensoracle::core;

namespace {

// Adds its own lifetime to a total.
class Stopwatch {
 public:
  explicit Stopwatch(double& total) : total_(total) {}
  ~Stopwatch() { total_ += steady_clock() - start_; }

 private:
  double& total_;
  const double start_ = steady_clock();
};

std::vector<std::string> find_files(const std::vector<std::string>& paths, const char* what) {
  std::vector<std::string> files;
  for (const std::string& path : paths) {
    if (path_status(path).kind == PathKind::missing)
      fail(TENSORACLE_FILE_NOT_FOUND, "the ", what, " ", quote(path), " does not exist");
    files.push_back(File(absolute_path(path)).path());
  }
  return files;
}

std::vector<std::string> digests_of(const std::vector<SourceDigest>& sources) {
  std::vector<std::string> digests;
  for (const SourceDigest& source : sources) digests.push_back(source.digest());
  return digests;
}

Json records_of(const std::vector<SourceDigest>& sources) {
  Json records = Json::array();
  for (const SourceDigest& source : sources)
    records.push_back({{"path", source.path()}, {"digest", source.digest()}});
  return records;
}

}  // namespace

tensoracle_request::tensoracle_request(EngineDeclaration declared)
    : declaration_(std::move(declared)),
      weight_files_(find_weight_files(declaration_.weights)),
      plugin_files_(find_files(declaration_.plugins, "plugin library")),
      graph_files_(find_files(declaration_.graph_files, "graph file")) {}

Samples& tensoracle_request::samples() {
  if (phase_ != Phase::declaring)
    fail(TENSORACLE_BAD_STATE, "samples are added before the request is resolved");
  return samples_;
}

std::string tensoracle_request::path() const {
  return entry_path(declaration_.cache.folder, declaration_.name, key_);
}

std::string tensoracle_request::label() const {
  return text("engine ", quote(declaration_.name), " (", key_.substr(0, 12), ")");
}

void tensoracle_request::identify(const tensoracle_request_callbacks& callbacks) {
  if (declaration_.by_network() && !declaration_.backend.can_build()) {
    fail(TENSORACLE_CACHE_MISS, "with no graph_version, ", quote(declaration_.name),
         " is known by its network, and tensorrt_lean cannot define one. Build it and open it with a "
         "graph_version, or use load_engine.");
  }
  {
    const Stopwatch watch(seconds_.hashing);
    const CacheLocation& cache = declaration_.cache;
    for (WeightFile& weights : weight_files_)
      weights.stamp = weight_digests_.emplace_back(File(weights.path), cache).stamp();
    for (const std::string& file : plugin_files_) plugin_digests_.emplace_back(File(file), cache);
    for (const std::string& file : graph_files_) graph_digests_.emplace_back(File(file), cache);
    if (declaration_.by_network()) {
      defined_network(callbacks).require_complete();
      record_ = read_json(TENSORACLE_INVALID_ARGUMENT, "the network",
                          [&] { return network_->record(Network::Values::place); });
    }
  }
  identity_ =
      make_identity(declaration_,
                    {digests_of(weight_digests_), digests_of(plugin_digests_), digests_of(graph_digests_),
                     samples_.digest(), record_.is_null() ? "" : key_of(record_)},
                    target_of(declaration_.backend, declaration_.settings, declaration_.compute_capabilities,
                              declaration_.device));
  // A network's record does not show how its products are computed. A version stands for that too.
  if (declaration_.by_network() && splits_products()) identity_["graph"]["products"] = "split";
  key_ = key_of(identity_);
}

// TensorRT-RTX multiplies fp32 matrices in TF32 whatever its flag says, so the backend splits their operands.
bool tensoracle_request::splits_products() const {
  return declaration_.backend.is_rtx() && !declaration_.settings.at("tf32").get<bool>() && network_ &&
         network_->description().value("splittable_products", false);
}

tensoracle_request::Entry tensoracle_request::look_up() {
  damage_.clear();
  if (declaration_.force_rebuild) return nullptr;
  const Stopwatch watch(seconds_.verifying);
  for (const std::string& folder : declaration_.cache.search_order()) {
    try {
      auto entry =
          std::make_unique<tensoracle_entry>(entry_path(folder, declaration_.name, key_), declaration_.cache);
      if (entry->key() != key_) fail(TENSORACLE_CORRUPT_ENGINE, quote(entry->path), " holds another engine");
      for (const std::string& problem : damage_) log_warning(problem, "; using ", quote(entry->path));
      entry->reason = "hit";
      return entry;
    } catch (const Error& failure) {
      if (failure.status != TENSORACLE_FILE_NOT_FOUND) damage_.emplace_back(failure.what());
    }
  }
  return nullptr;
}

void tensoracle_request::take_lock(LockFile& lock, const tensoracle_request_callbacks& callbacks) {
  guard(nullptr, [&] { make_cache_folder(declaration_.cache.folder, "locks"); });
  const Stopwatch watch(seconds_.waiting);
  const double start = steady_clock();
  std::optional<Heartbeat> heartbeat;
  LockResult result;
  for (int pause = 1; (result = lock.try_acquire()) == LockResult::busy; pause = std::min(2 * pause, 50)) {
    if (declaration_.lock_timeout && steady_clock() - start >= *declaration_.lock_timeout) {
      fail(TENSORACLE_LOCK_TIMEOUT, "gave up after ", dump_json(*declaration_.lock_timeout),
           " s: ", lock.holder(), " is still building ", label());
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(pause));
    if (callbacks.poll) check_callback(callbacks.poll(callbacks.user), "poll");
    if (heartbeat) continue;
    log_warning("waiting for ", lock.holder(), " to build ", label());
    heartbeat.emplace("waiting for " + label());
  }
  if (result == LockResult::unsupported) log_info(lock.problem(), "; building without a lock");
}

tensoracle_request::Entry tensoracle_request::adopt(const tensoracle_request_callbacks& callbacks) {
  if (declaration_.force_rebuild) return nullptr;
  const Stopwatch watch(seconds_.verifying);
  Adoption found = tensoracle::core::adopt(declaration_, identity_, [&] {
    return declaration_.backend.can_build() ? &defined_network(callbacks) : nullptr;
  });
  obstacle_ = std::move(found.obstacle);
  if (found.entry) found.entry->reason = "hit";
  return std::move(found.entry);
}

std::string tensoracle_request::miss_reason() const {
  if (declaration_.force_rebuild) return "force_rebuild";
  if (!damage_.empty()) return damage_.back();
  if (!declaration_.miss_reason.empty()) return declaration_.miss_reason;
  return obstacle_.empty() ? explain_miss(declaration_.cache, identity_, record_) : obstacle_;
}

void tensoracle_request::run_graph(const tensoracle_request_callbacks& callbacks, Phase phase) {
  const bool first = !weights_;
  if (first) weights_ = std::make_unique<tensoracle_weights>(weight_files_);
  phase_ = phase;
  const int result = callbacks.build(callbacks.user, this, weights_.get(), phase == Phase::defining);
  phase_ = Phase::resolving;
  if (phase == Phase::building) trim_heap();
  check_callback(result, "build");
  if (phase == Phase::building ? !built_ : !network_)
    fail(TENSORACLE_BAD_STATE, "the build callback delivered nothing");
  if (first && !weights_->tensors.empty() && !weights_->any_handed_out()) {
    log_warning(
        "the graph of ", quote(declaration_.name), " read none of its weights (",
        quote(weights_->paths.front()), weights_->paths.size() > 1 ? " and more" : "",
        "), so they are not in the engine. Read them from its second argument, or leave weights out.");
  }
}

const Network& tensoracle_request::defined_network(const tensoracle_request_callbacks& callbacks) {
  if (!network_) run_graph(callbacks, Phase::defining);
  return *network_;
}

// Everything after the first miss.
tensoracle_request::Entry tensoracle_request::obtain(const tensoracle_request_callbacks& callbacks) {
  const bool may_build = !declaration_.no_build && declaration_.backend.can_build();
  LockFile lock(text(declaration_.cache.folder, "/locks/", key_, ".lock"));
  if (may_build) {
    take_lock(lock, callbacks);
    // Waiters verify a finished entry together, not one after another under the lock.
    bool saved = false;
    guard(nullptr, [&] { saved = path_status(path()).kind == PathKind::file; });
    if (saved && !declaration_.force_rebuild) {
      lock.release();
      if (Entry entry = look_up()) return entry;
      take_lock(lock, callbacks);
      if (Entry entry = look_up()) return entry;
    }
  }
  if (callbacks.fetch && !declaration_.force_rebuild) {
    check_callback(callbacks.fetch(callbacks.user, this), "fetch");
    Entry entry = look_up();
    if (!entry) entry = adopt(callbacks);
    if (entry) {
      entry->reason = "fetched";
      return entry;
    }
  }
  const std::string reason = miss_reason();
  if (!may_build) {
    fail(TENSORACLE_CACHE_MISS, label(), " is not in the cache, and ",
         declaration_.no_build ? "building is forbidden" : "tensorrt_lean cannot build", ": ", reason);
  }
  if (network_) check_buildable();
  damage_.empty() ? log_info("building ", label(), ": ", reason)
                  : log_warning("rebuilding ", label(), ": ", reason);
  build_start_ = steady_clock();
  {
    const Stopwatch watch(seconds_.building);
    const Heartbeat heartbeat("building " + label());
    run_graph(callbacks, Phase::building);
  }
  built_->built = true;
  built_->reason = reason;
  log_info("built ", label(), " in ", static_cast<int64_t>(seconds_.building * 1000), " ms");
  return std::move(built_);
}

void tensoracle_request::check_graph(const tensoracle_entry& entry,
                                     const tensoracle_request_callbacks& callbacks) {
  const Network& current = defined_network(callbacks);
  const std::string found =
      read_json(TENSORACLE_CORRUPT_ENGINE, "the network record of " + quote(entry.path),
                [&] { return first_network_difference(stored_record(entry.file, entry.path), current); });
  if (found.empty()) return;
  fail(TENSORACLE_STALE_GRAPH, "the graph function no longer defines the network of ", label(), ": ", found,
       ". Change graph_version, or put what changed in params.");
}

tensoracle_request::Entry tensoracle_request::resolve(const tensoracle_request_callbacks& callbacks) {
  if (phase_ != Phase::declaring) fail(TENSORACLE_BAD_STATE, "a request is resolved once");
  required(callbacks.build, "the build callback");
  phase_ = Phase::resolving;
  identify(callbacks);
  Entry entry = look_up();
  if (!entry) entry = adopt(callbacks);
  if (!entry) entry = obtain(callbacks);
  if (!entry->built) {
    check_declared_io(declaration_.io, parse_tensors({{"tensors", entry->file.header().at("io")}}));
    if (declaration_.check_graph && declaration_.backend.can_build() && !declaration_.by_network())
      check_graph(*entry, callbacks);
    // A caller that goes on to load the plan records the use once that has worked.
    if (!declaration_.will_load) entry->record_use();
  }
  entry->seconds = seconds_;
  entry->declared_plugins = plugin_files_;
  warn_if_tf32_is_forced(*entry);
  return entry;
}

Json tensoracle_request::describe() const {
  if (key_.empty())
    fail(TENSORACLE_BAD_STATE,
         "a request has no key until it is resolved, nor before its network is set if it has no "
         "graph_version");
  return {{"key", key_},
          {"identity", identity_},
          {"path", path()},
          {"cache_dir", declaration_.cache.folder},
          {"split_products", splits_products()},
          {"needs_earlier_entry", declaration_.no_build && had_another_key(identity_)}};
}

void tensoracle_request::set_network(Json network) {
  if (phase_ != Phase::building && phase_ != Phase::defining)
    fail(TENSORACLE_BAD_STATE, "the network is set from the build callback");
  const std::vector<TensorSpec> tensors = parse_tensors(network);
  if (names_of(tensors, true).size() == tensors.size()) {
    fail(TENSORACLE_BUILD_FAILED,
         "the graph function marked no output; mark each result as an output of the network");
  }
  if (!network.contains("layers")) network["layers"] = Json::array();
  network_.emplace(std::move(network), *weights_);
  if (phase_ != Phase::building) return;
  // A backend that defines the network anew for the build must come to the one that is in the key.
  if (!record_.is_null()) {
    const Json again = network_->record(Network::Values::place);
    if (again != record_) {
      fail(TENSORACLE_BUILD_FAILED, "the graph of ", label(),
           " defined another network the second time: ", first_network_difference(record_, again));
    }
  }
  check_buildable();
}

void tensoracle_request::add_reference(const tensoracle_binding* tensors, size_t count, const Json& rule) {
  if (phase_ != Phase::building || !network_)
    fail(TENSORACLE_BAD_STATE, "a reference is added from the build callback, after the network");
  const std::vector<TensorSpec> declared = parse_tensors(network_->description());
  Sample sample = Sample::reference(tensors, count, with_row_axes(rule, declared));
  check_sample_fits(sample, samples_.size(), declared, profiles());
  samples_.add(std::move(sample));
}

void tensoracle_request::add_notes(Json notes) {
  if (phase_ != Phase::building) fail(TENSORACLE_BAD_STATE, "notes are added from the build callback");
  notes_.update(read_build_notes(std::move(notes)));
}

std::vector<Profile> tensoracle_request::profiles() const {
  const Json& network = network_->description();
  return network.contains("profiles") ? parse_profiles(network.at("profiles")) : declaration_.profiles;
}

void tensoracle_request::check_buildable() const {
  const Json& network = network_->description();
  const std::vector<TensorSpec> tensors = parse_tensors(network);
  check_declared_inputs(profiles(), tensors);
  check_declared_io(declaration_.io, tensors);
  samples_.check_against(tensors, profiles());
}

Json tensoracle_request::make_header() const {
  const Json& network = network_->description();
  const int64_t now = wall_clock();
  Json header = {{"kind", "engine"},
                 {"key", key_},
                 {"identity", identity_},
                 {"io", network.at("tensors")},
                 {"build",
                  {{"time", now / 1'000'000'000},
                   {"nanosecond", now % 1'000'000'000},
                   {"seconds", steady_clock() - build_start_},
                   {"tensoracle", tensoracle_version()},
                   {"weights", records_of(weight_digests_)},
                   {"plugins", records_of(plugin_digests_)},
                   {"graph_files", records_of(graph_digests_)}}}};
  if (network.contains("profiles")) header["build"]["profiles"] = network.at("profiles");
  if (!notes_.empty()) header["build"]["notes"] = notes_;
  // A caller that does not know of splitting leaves its products to TF32.
  if (!network.contains("splittable_products"))
    header["build"]["fp32_products"] = network.value("fp32_products", false);
  if (is_complete(network)) {
    Json structure = network_->record(Network::Values::none);
    if (splits_products()) structure["products"] = "split";
    header["build"]["structure"] = structural_key(identity_, structure);
  }
  // What a record cannot tell may differ between two networks of one structural key.
  if (declaration_.settings.contains("refittable") &&
      guard(nullptr, [&] { network_->require_complete(); }) == TENSORACLE_OK)
    header["build"]["constants"] = network_->constants();
  return header;
}

Json tensoracle_request::find_donors() const {
  if (phase_ != Phase::building || !network_)
    fail(TENSORACLE_BAD_STATE, "donors are found from the build callback, after the network");
  const Json build = make_header().at("build");
  Json found = {{"donors", Json::array()}, {"constants", build.value("constants", Json::array())}};
  if (build.contains("constants") && !declaration_.force_rebuild)
    found["donors"] = entries_of_structure(declaration_.cache, build.at("structure"));
  return found;
}

std::string tensoracle_request::timings_path(bool for_writing) const {
  const Json identity = describe().at("identity");
  if (for_writing) guard(nullptr, [&] { make_cache_folder(declaration_.cache.folder, "timings"); });
  Json shared_by = {identity.at("backend"), identity.at("target"), identity.at("platform")};
  // Such a target covers many kinds of GPU, and timings hold for one. A caller with no GPU times nothing.
  if (declaration_.settings.contains("hardware_compatibility"))
    guard(nullptr, [&] { shared_by.push_back(cuda::gpu_kind(cuda::resolve_device(declaration_.device))); });
  return text(declaration_.cache.folder, "/timings/", tag_of(shared_by), ".timings");
}
