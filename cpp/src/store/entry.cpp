#include "store/entry.hpp"

#include <algorithm>

#include "abi/log.hpp"
#include "cuda/device.hpp"
#include "identity/source_digest.hpp"
#include "platform/folder.hpp"
#include "platform/process.hpp"
#include "program/program.hpp"
#include "signature/declared_io.hpp"
#include "store/bare_plan.hpp"
#include "store/samples.hpp"
#include "store/search.hpp"
#include "store/side_file.hpp"

using namespace tensoracle::core;

namespace {

// The library with this digest: where an import put it, or where it was at build time.
std::string locate_plugin(const tensoracle_entry& entry, const std::string& digest,
                          const std::string& built_from) {
  std::vector<std::string> candidates;
  for (const std::string& folder : entry.cache.search_order())
    candidates.push_back(text(folder, "/plugins/", digest, ".so"));
  candidates.push_back(text(parent_of(parent_of(entry.path)), "/plugins/", digest, ".so"));
  candidates.push_back(built_from);
  for (const std::string& path : candidates) {
    bool matches = false;
    guard(nullptr, [&] { matches = SourceDigest(File(path), entry.cache).digest() == digest; });
    if (matches) return path;
  }
  return "";
}

// A library that is not found is left out: the caller may have registered it from elsewhere.
std::vector<std::string> plugin_paths(const tensoracle_entry& entry) {
  if (entry.declared_plugins) return *entry.declared_plugins;
  std::vector<std::string> paths;
  for (const Json& plugin : entry.file.header().at("build").value("plugins", Json::array())) {
    if (std::string path = locate_plugin(entry, plugin.at("digest"), plugin.at("path")); !path.empty())
      paths.push_back(path);
  }
  return paths;
}

template <class Body>
tensoracle_status with_entry(const tensoracle_entry* entry, tensoracle_error** error, Body&& body) {
  return guard(error, [&] {
    read_json(TENSORACLE_CORRUPT_ENGINE, "the header of " + quote(required(entry, "entry")->path), body);
  });
}

}  // namespace

tensoracle_entry::tensoracle_entry(const std::string& file_path, CacheLocation location)
    : cache(std::move(location)), path(absolute_path(file_path)), source(path), file(source, "engine") {}

tensoracle_entry::tensoracle_entry(std::vector<char> content, CacheLocation location)
    : cache(std::move(location)), file(std::move(content), "the unsaved engine", "engine") {}

tensoracle_entry::tensoracle_entry(const std::string& plan_path, CacheLocation location, const Json& query)
    : cache(std::move(location)),
      path(absolute_path(plan_path)),
      source(path),
      file(open_bare_plan(source, cache, query)) {}

std::shared_ptr<const Program> tensoracle_entry::program() const {
  return std::make_shared<Program>(read_program([&](const std::string& section) {
    return file.has_section(section) ? std::optional(file.section(section)) : std::nullopt;
  }));
}

std::shared_ptr<const Program> tensoracle_entry::program_for(int device) const {
  const std::shared_ptr<const Program> read = program();
  check_program_fits(*read, name(), cuda::gpu_kind(cuda::resolve_device(device)).at("compute_capability"));
  return read;
}

bool tensoracle_entry::in_layer() const {
  return std::any_of(cache.layers.begin(), cache.layers.end(),
                     [&](const std::string& layer) { return parent_of(path) == layer + "/engines"; });
}

void tensoracle_entry::record_use() const {
  // A file that was copied out of a cache keeps its time: build tools look at it.
  if (source && !in_layer() && parse_entry_file_name(name_of(path))) source.touch();
}

void tensoracle_entry::note_loaded(const Json& description, const char* io) {
  file.release_pages();
  read_json(TENSORACLE_INVALID_ARGUMENT, "io", [&] {
    const Json declared = parse_json(io ? io : "null", TENSORACLE_INVALID_ARGUMENT, "io");
    validate_declared_io(declared);
    check_declared_io(declared, parse_tensors(description));
  });
  record_use();
}

std::pair<std::string, std::string> tensoracle_entry::side_paths(const char* kind, int device) const {
  const std::string tag = side_tag(key(), device);
  const auto beside = [&](std::string engine) {
    if (ends_with(engine, ".engine")) engine.resize(engine.rfind('.'));
    return text(engine, ".", tag, ".", kind);
  };
  const std::string in_cache = beside(entry_path(cache.folder, is_bare() ? "plan" : name(), key()));
  return {in_cache, path.empty() || is_bare() ? in_cache : beside(path)};
}

std::optional<EngineFile> tensoracle_entry::read_side(const char* kind, int device) const {
  const auto [in_cache, beside] = side_paths(kind, device);
  // Whichever write_side would choose is the more recent.
  const bool writes_beside = !in_layer() && is_writable(parent_of(beside));
  if (auto found = read_side_file(writes_beside ? beside : in_cache, kind, true); found || beside == in_cache)
    return found;
  return read_side_file(writes_beside ? in_cache : beside, kind, writes_beside);
}

void tensoracle_entry::write_side(const char* kind, int device, Json facts, std::string_view data) const {
  if (path.empty()) return;
  const auto [in_cache, beside] = side_paths(kind, device);
  facts["key"] = key();
  if (beside != in_cache && !in_layer() && write_side_file(beside, kind, facts, data)) return;
  guard(nullptr, [&] { make_cache_folder(cache.folder, "engines"); });
  write_side_file(in_cache, kind, std::move(facts), data);
}

std::string tensoracle::core::side_tag(const std::string& key, int device) {
  return tag_of({{"key", key},
                 {"gpu", cuda::gpu_kind(cuda::resolve_device(device))},
                 {"driver", cuda::driver_version()},
                 {"tf32_override", environment("NVIDIA_TF32_OVERRIDE")}});
}

void tensoracle::core::warn_if_tf32_is_forced(const tensoracle_entry& entry) {
  if (!entry.is_rtx() || entry.identity().at("settings").value("tf32", false) ||
      !entry.file.header().at("build").value("fp32_products", false) ||
      environment("NVIDIA_TF32_OVERRIDE") == "0") {
    return;
  }
  log_warning("engine ", quote(entry.name()),
              " was built by an earlier release, in which TensorRT-RTX runs fp32 matrix products in TF32 "
              "(relative error near 3e-4) although tf32 is off. Build it again with force_rebuild for full "
              "fp32, or set tf32 to accept it.");
}

tensoracle_status tensoracle_entry_open(const char* query, tensoracle_entry** entry,
                                        tensoracle_error** error) {
  return guard(error, [&] {
    required(entry, "entry");
    const Json options = parse_options(query, "the query");
    check_fields(options,
                 {"path", "name", "key", "latest", "plan", "value_ranges", "allow_host_code", "will_load",
                  "backend", "device", "cache_dir", "cache_layers"},
                 "the query");
    const double start = steady_clock();
    std::unique_ptr<tensoracle_entry> found = read_json(TENSORACLE_INVALID_ARGUMENT, "the query", [&] {
      const CacheLocation cache = locate_cache(options);
      const bool latest = options.value("latest", false);
      if (latest && options.value("name", "").empty())
        fail(TENSORACLE_INVALID_ARGUMENT, "latest chooses among the entries of one name; give the name");
      if (options.contains("plan"))
        return std::make_unique<tensoracle_entry>(options.at("plan").get<std::string>(), cache, options);
      if (options.contains("path"))
        return std::make_unique<tensoracle_entry>(options.at("path").get<std::string>(), cache);
      return find_entry(cache, options.value("name", ""), options.value("key", ""), latest,
                        parse_backend(options.at("backend")), options.value("device", -1));
    });
    found->seconds.verifying = steady_clock() - start;
    if (options.value("will_load", Json()) != false) warn_if_tf32_is_forced(*found);
    *entry = found.release();
  });
}

void tensoracle_entry_destroy(tensoracle_entry* entry) { delete entry; }

tensoracle_status tensoracle_entry_describe(const tensoracle_entry* entry, tensoracle_document** description,
                                            tensoracle_error** error) {
  return with_entry(entry, error, [&] {
    required(description, "description");
    const auto& seconds = entry->seconds;
    *description = make_document({
        {"path", entry->path.empty() ? Json() : Json(entry->path)},
        {"key", entry->key()},
        {"built", entry->built},
        {"reason", entry->reason},
        {"size", entry->file.head().file_size},
        {"seconds",
         {{"hashing", seconds.hashing},
          {"waiting", seconds.waiting},
          {"building", seconds.building},
          {"verifying", seconds.verifying}}},
        {"identity", entry->identity()},
        {"io", entry->file.header().at("io")},
        {"build", entry->file.header().at("build")},
        {"plugins", plugin_paths(*entry)},
        {"samples", entry->file.header().value("samples", Json::array())},
    });
  });
}

const void* tensoracle_entry_plan(const tensoracle_entry* entry, size_t* size) {
  std::string_view plan;
  with_entry(entry, nullptr, [&] { plan = entry->file.section("plan"); });
  if (size) *size = plan.size();
  return plan.data();
}

tensoracle_status tensoracle_entry_save_plan(const tensoracle_entry* entry, const char* path,
                                             tensoracle_error** error) {
  return with_entry(entry, error, [&] {
    const std::string destination = absolute_path(required(path, "path"));
    if (entry->is_program()) {
      throw Error(TENSORACLE_INVALID_ARGUMENT,
                  text("engine ", quote(entry->name()),
                       " is a program: it launches kernels between its plans, so no one TensorRT plan holds "
                       "it. Ship it with `tensoracle cache export`, and run it with load_engine. If "
                       "the kernels are there only for speed, build it with tune='one_plan'."),
                  "program");
    }
    const PathStatus found = path_status(destination);
    if (found.kind != PathKind::missing && found.kind != PathKind::file)
      fail(TENSORACLE_INVALID_ARGUMENT, quote(destination), " is a folder or a device; name a file");
    if (entry->source && found.stamp.same_file(entry->source.stamp()))
      fail(TENSORACLE_INVALID_ARGUMENT, quote(destination), " is the engine's own file; name another");
    AtomicFile file(destination);
    file.write(entry->file.section("plan"));
    file.commit();
  });
}

tensoracle_status tensoracle_entry_sample_data(const tensoracle_entry* entry, size_t sample, const char* name,
                                               const void** data, size_t* size, tensoracle_error** error) {
  return with_entry(entry, error, [&] {
    const std::string_view bytes = entry->file.section(sample_section(sample, required(name, "name")));
    *required(data, "data") = bytes.data();
    *required(size, "size") = bytes.size();
  });
}

tensoracle_status tensoracle_entry_check_compatible(const tensoracle_entry* entry, const char* backend,
                                                    int32_t device, tensoracle_error** error) {
  return with_entry(entry, error, [&] {
    const Json named = parse_options(backend, "the backend");
    const Backend loader =
        read_json(TENSORACLE_INVALID_ARGUMENT, "the backend", [&] { return parse_backend(named); });
    if (entry->is_bare()) {
      // Only TensorRT can tell what a bare plan needs, beyond a GPU.
      cuda::gpu_kind(cuda::resolve_device(device));
    } else if (const std::string why = incompatibility(entry->identity(), loader, device); !why.empty()) {
      fail(TENSORACLE_INCOMPATIBLE_ENGINE, "engine ", quote(entry->name()), " cannot be loaded here: ", why);
    }
  });
}
