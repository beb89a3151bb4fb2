#include "cache/inventory.hpp"

#include <algorithm>
#include <map>

#include "digest/sha256.hpp"
#include "identity/identity.hpp"
#include "platform/threads.hpp"
#include "store/engine_file.hpp"
#include "tensoracle/c/cache.h"

namespace tensoracle::core {
namespace {

// Starting a thread costs about as much as reading a few headers.
constexpr size_t kHeadersPerThread = 64;

bool is_hex_name(std::string_view name, size_t digits, std::string_view suffix) {
  return name.size() == digits + suffix.size() && ends_with(name, suffix) && is_hex(name.substr(0, digits));
}

bool is_digest_record(std::string_view name) {
  const size_t dash = name.find_first_not_of("0123456789");
  return dash != 0 && dash < name.size() - 1 && name[dash] == '-' &&
         name.find_first_not_of("0123456789", dash + 1) == name.npos;
}

std::pair<CacheFileKind, std::string> kind_of(const std::string& part, const std::string& name) {
  using Kind = CacheFileKind;
  if (part == "engines") {
    if (const auto parts = parse_entry_file_name(name))
      return {parts->tag.empty() ? Kind::entry : Kind::side_file, parts->key};
  }
  if (part == "locks" && is_hex_name(name, kKeyDigits, ".lock"))
    return {Kind::lock, name.substr(0, kKeyDigits)};
  if (part == "plugins" && is_hex_name(name, kKeyDigits, ".so"))
    return {Kind::plugin, name.substr(0, kKeyDigits)};
  if (part == "timings" && is_hex_name(name, kTagDigits, ".timings")) return {Kind::timings, ""};
  if (part == "digests" && !name.empty() && is_digest_record(name)) return {Kind::digest, ""};
  return {Kind::unknown, ""};
}

// "engines/<slug>.<key>", which an engine shares with its side files.
std::string_view stem_of(const CacheFile& file) {
  return std::string_view(file.file).substr(0, file.file.find('.') + 1 + kKeyDigits);
}

void read_header(const std::string& cache, ListedEntry& entry) {
  const std::string path = text(cache, "/", entry.engine.file);
  const size_t start = entry.engine.file.find('/') + 1;
  entry.name = entry.engine.file.substr(start, entry.engine.file.find('.') - start);
  try {
    Json header = read_engine_head(File(path)).header;
    if (header.at("kind") != "engine" || header.at("key") != entry.engine.id)
      fail(TENSORACLE_CORRUPT_ENGINE, quote(path), " is not the engine that its name says");
    Json& identity = header.at("identity");
    read_json(TENSORACLE_CORRUPT_ENGINE, "the header of " + quote(path), [&] {
      for (const Json* digests : {&identity["weights"], &identity["plugins"], &identity["graph"]["files"]})
        entry.digests.insert(entry.digests.end(), digests->begin(), digests->end());
    });
    entry.name = identity.at("name");
    if (identity.contains("/model/part"_json_pointer)) entry.part = identity.at("model").at("part");
    entry.in_pipeline = identity.contains("/model/forward_only"_json_pointer) ||
                        identity.contains("/model/decisions_for"_json_pointer);
    entry.built = build_time(header);
    entry.backend = std::move(identity.at("backend"));
    entry.target = std::move(identity.at("target"));
    entry.platform = std::move(identity["platform"]);
  } catch (const Error& failure) {
    entry.problem = failure.what();
    entry.opaque = failure.status != TENSORACLE_CORRUPT_ENGINE;
    if (failure.status == TENSORACLE_FILE_NOT_FOUND) entry.engine.status.kind = PathKind::missing;
  }
}

void list_folder_entries(const std::string& folder, bool read_only, const Json& options, Json& listed) {
  const std::string name = options.value("name", ""), key = options.value("key", "");
  const std::string start = name.empty() ? "" : text("engines/", slug_of(name), ".");
  std::vector<CacheFile> files = scan_cache_part(folder, "engines", Links::follow);
  const auto unwanted = [&](const CacheFile& file) {
    return !starts_with(file.id, key) || !starts_with(file.file, start);
  };
  files.erase(std::remove_if(files.begin(), files.end(), unwanted), files.end());
  for (ListedEntry& entry : read_entries(folder, files)) {
    if (!name.empty() && entry.problem.empty() && entry.name != name) continue;
    Json& item = listed.emplace_back();
    item["name"] = std::move(entry.name);
    item["key"] = entry.engine.id;
    item["path"] = text(folder, "/", entry.engine.file);
    item["read_only"] = read_only;
    item["size"] = entry.size();
    item["last_use"] = last_use_of(entry.engine);
    item["backend"] = std::move(entry.backend);
    item["target"] = std::move(entry.target);
    item["problem"] = std::move(entry.problem);
    Json& side_files = item["side_files"] = Json::array();
    for (const CacheFile& side : entry.side_files) side_files.push_back(text(folder, "/", side.file));
  }
}

}  // namespace

CacheFile classify_cache_file(const std::string& file) {
  const size_t slash = file.find('/');
  if (slash == file.npos) return {file, CacheFileKind::unknown, "", {}};
  const std::string part = file.substr(0, slash), name = file.substr(slash + 1);
  const std::string destination = destination_of_temporary(name);
  auto [kind, id] = kind_of(part, destination.empty() ? name : destination);
  if (!destination.empty() && kind != CacheFileKind::unknown) kind = CacheFileKind::temporary;
  return {file, kind, std::move(id), {}};
}

std::vector<CacheFile> scan_cache_part(const std::string& cache, const std::string& part, Links links) {
  std::vector<CacheFile> files;
  for (const std::string& name : list_folder(text(cache, "/", part))) {
    CacheFile file = classify_cache_file(text(part, "/", name));
    const std::string path = text(cache, "/", file.file);
    file.status = path_status(path, Links::keep);
    // A link that leads nowhere, or round in a circle, stays a link.
    if (file.status.kind == PathKind::link && links == Links::follow)
      guard(nullptr, [&] { file.status = path_status(path); });
    if (file.status.kind != PathKind::missing) files.push_back(std::move(file));
  }
  return files;
}

uint64_t ListedEntry::size() const {
  uint64_t total = engine.status.stamp.size;
  for (const CacheFile& side : side_files) total += side.status.stamp.size;
  return total;
}

std::vector<ListedEntry> read_entries(const std::string& cache, const std::vector<CacheFile>& files) {
  std::vector<ListedEntry> entries;
  std::multimap<std::string_view, const CacheFile*> side_files;
  for (const CacheFile& file : files) {
    if (file.status.kind != PathKind::file) continue;
    if (file.kind == CacheFileKind::entry) entries.emplace_back().engine = file;
    if (file.kind == CacheFileKind::side_file) side_files.emplace(stem_of(file), &file);
  }
  const size_t threads = std::min<size_t>(available_cores(), entries.size() / kHeadersPerThread + 1);
  parallel_for(entries.size(), static_cast<unsigned>(threads), [&](size_t index) {
    ListedEntry& entry = entries[index];
    read_header(cache, entry);
    for (auto [side, end] = side_files.equal_range(stem_of(entry.engine)); side != end; ++side)
      entry.side_files.push_back(*side->second);
  });
  const auto vanished = [](const ListedEntry& entry) {
    return entry.engine.status.kind == PathKind::missing;
  };
  entries.erase(std::remove_if(entries.begin(), entries.end(), vanished), entries.end());
  return entries;
}

Json parse_cache_options(const char* options) { return parse_options(options ? options : "{}", "options"); }

}  // namespace tensoracle::core

using namespace tensoracle::core;

tensoracle_status tensoracle_cache_list(const char* options, tensoracle_document** listing,
                                        tensoracle_error** error) {
  return guard(error, [&] {
    required(listing, "listing");
    const Json given = parse_cache_options(options);
    read_json(TENSORACLE_INVALID_ARGUMENT, "options", [&] {
      const CacheLocation cache = locate_cache(given);
      Json found = {{"path", cache.folder}, {"layers", cache.layers}, {"entries", Json::array()}};
      for (const std::string& folder : cache.search_order())
        list_folder_entries(folder, folder != cache.folder, given, found["entries"]);
      *listing = make_document(std::move(found));
    });
  });
}

tensoracle_status tensoracle_cache_diff(const char* before, const char* after, tensoracle_document** fields,
                                        tensoracle_error** error) {
  return guard(error, [&] {
    required(fields, "fields");
    Json found = Json::array();
    for (const Difference& item :
         differences(parse_json(required(before, "before"), TENSORACLE_INVALID_ARGUMENT, "before"),
                     parse_json(required(after, "after"), TENSORACLE_INVALID_ARGUMENT, "after"))) {
      found.push_back({{"field", item.field}, {"before", item.before}, {"after", item.after}});
    }
    *fields = make_document(std::move(found));
  });
}
