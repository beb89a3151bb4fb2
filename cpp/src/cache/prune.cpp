// Surveying a cache for a prune, and carrying the plan out beside other processes.
#include <algorithm>

#include "cache/prune_plan.hpp"
#include "platform/lock.hpp"
#include "platform/process.hpp"
#include "tensoracle/c/cache.h"

using namespace tensoracle::core;

namespace {

constexpr const char* kParts[] = {"digests", "engines", "locks", "plugins", "timings"};
// In the order of CacheFileKind.
constexpr const char* kKindNames[] = {"entry",  "side_file", "timings",   "plugin",
                                      "digest", "lock",      "temporary", "unknown"};
// Where a lock proves nothing, an owner is presumed alive for this long.
constexpr int64_t kLongestBuildNanoseconds = 86'400'000'000'000;

// Locks a lock file or a temporary file whose owner is dead. Empty if the owner may be alive.
File claim(const std::string& path, CacheFileKind kind) {
  File file(path);
  const FileStamp stamp = file.stamp();
  const auto younger_than = [&](int64_t age) { return stamp.modified > wall_clock() - age; };
  // An owner creates the file, locks it, and only then writes. To lock an empty one could lock the owner out.
  if (stamp.size == 0 && younger_than(kGraceNanoseconds)) return {};
  const LockResult result = try_lock(file);
  if (result == LockResult::busy) return {};
  // A network file system may keep each host's locks to itself.
  const bool elsewhere = kind == CacheFileKind::lock && stamp.size != 0 &&
                         !ends_with(LockFile(path).holder(), " on host " + host_name());
  if ((result == LockResult::unsupported || elsewhere) && younger_than(kLongestBuildNanoseconds)) return {};
  return path_status(path, Links::keep).stamp.same_file(stamp) ? std::move(file) : File();
}

bool has_live_owner(const std::string& path, CacheFileKind kind) {
  bool alive = true;
  const tensoracle_status status = guard(
      nullptr, [&] { alive = path_status(path, Links::keep).kind == PathKind::file && !claim(path, kind); });
  return alive && status != TENSORACLE_FILE_NOT_FOUND;
}

bool is_being_built(const std::string& cache, const CacheFile& file) {
  return starts_with(file.file, "engines/") &&
         has_live_owner(text(cache, "/locks/", file.id, ".lock"), CacheFileKind::lock);
}

Json item_of(const PruneItem& planned) {
  const CacheFile& file = *planned.file;
  Json item;
  item["kind"] = kKindNames[static_cast<int>(file.kind)];
  item["file"] = file.file;
  item["size"] = planned.size();
  item["last_use"] = last_use_of(file);
  item["reason"] = planned.reason;
  if (!planned.entry) return item;
  item["name"] = planned.entry->name;
  item["key"] = file.id;
  Json& side_files = item["side_files"] = Json::array();
  for (const CacheFile& side : planned.entry->side_files) side_files.push_back(side.file);
  return item;
}

// Null for a file that a prune may remove.
const char* why_untouchable(const CacheFile& file) {
  if (file.status.kind == PathKind::link) return "a link, which is not followed";
  return file.kind == CacheFileKind::unknown || file.status.kind != PathKind::file ? "not recognised"
                                                                                   : nullptr;
}

// What is not the prune's to remove goes to `untouchable`.
CacheInventory survey(const CacheLocation& cache, std::vector<CacheFile>& untouchable) {
  CacheInventory inventory;
  std::set<std::string> locked_keys;
  for (const std::string& part : list_folder(cache.folder)) {
    const PathStatus status = path_status(text(cache.folder, "/", part), Links::keep);
    if (status.kind != PathKind::folder || std::find(kParts, std::end(kParts), part) == std::end(kParts)) {
      untouchable.push_back({part, CacheFileKind::unknown, "", status});
      continue;
    }
    for (CacheFile& file : scan_cache_part(cache.folder, part, Links::keep)) {
      if (file.kind == CacheFileKind::lock) locked_keys.insert(file.id);
      (why_untouchable(file) ? untouchable : inventory.files).push_back(std::move(file));
    }
  }
  for (CacheFile& file : inventory.files) {
    const std::string path = text(cache.folder, "/", file.file);
    if (file.kind == CacheFileKind::digest)
      guard(nullptr, [&] { file.id = File(path).read_all(512).substr(0, kKeyDigits); });
    const bool owned = file.kind == CacheFileKind::lock || file.kind == CacheFileKind::temporary;
    if ((owned && has_live_owner(path, file.kind)) ||
        (locked_keys.count(file.id) && is_being_built(cache.folder, file)))
      inventory.busy.insert(file.file);
  }
  inventory.entries = read_entries(cache.folder, inventory.files);
  std::set<std::string_view> own;
  for (const ListedEntry& entry : inventory.entries) own.insert(entry.engine.file);
  for (const std::string& folder : cache.search_order()) {
    std::vector<CacheFile> files = scan_cache_part(folder, "engines", Links::follow);
    const auto is_own = [&](const CacheFile& file) { return folder == cache.folder && own.count(file.file); };
    files.erase(std::remove_if(files.begin(), files.end(), is_own), files.end());
    for (ListedEntry& entry : read_entries(folder, files))
      inventory.fixed_entries.push_back(std::move(entry));
  }
  inventory.now = wall_clock();
  return inventory;
}

PruneRule parse_rule(const Json& options) {
  if (options.count("unused_for") + options.count("max_size") + options.count("keep") +
          options.count("keys") !=
      1)
    fail(TENSORACLE_INVALID_ARGUMENT, "give exactly one of unused_for, max_size, keep and keys");
  PruneRule rule;
  if (options.contains("keys")) {
    rule.keys = options.at("keys").get<std::set<std::string>>();
  } else if (options.contains("keep")) {
    if (!options.at("keep").is_number_unsigned())
      fail(TENSORACLE_INVALID_ARGUMENT, "keep must be a whole number of entries, 0 or more");
    rule.keep = options.at("keep").get<uint64_t>();
  } else if (options.contains("max_size")) {
    if (!options.at("max_size").is_number_unsigned())
      fail(TENSORACLE_INVALID_ARGUMENT, "max_size must be a whole number of bytes, 0 or more");
    rule.max_size = options.at("max_size").get<uint64_t>();
  } else {
    rule.unused_for = options.at("unused_for").get<double>();
    if (*rule.unused_for < 0) fail(TENSORACLE_INVALID_ARGUMENT, "unused_for must not be negative");
  }
  return rule;
}

Json make_plan(const Json& options) {
  const PruneRule rule = parse_rule(options);
  const CacheLocation cache = locate_cache(options);
  std::vector<CacheFile> untouchable;
  const CacheInventory inventory = survey(cache, untouchable);
  PrunePlan plan = plan_prune(inventory, rule);
  for (const CacheFile& file : untouchable) {
    if (!rule.keys || rule.keys->count(file.id))
      plan.excluded.push_back({&file, nullptr, why_untouchable(file)});
  }
  Json document = {{"path", cache.folder},          {"layers", cache.layers},  {"size", plan.size},
                   {"size_after", plan.size_after}, {"remove", Json::array()}, {"excluded", Json::array()}};
  for (const PruneItem& item : plan.remove) {
    Json& listed = document["remove"].emplace_back(item_of(item));
    // What was used or replaced after this moment is spared, unless it was asked for by its key.
    if (!rule.keys || !item.entry) listed["modified"] = text(item.file->status.stamp.modified);
  }
  for (const PruneItem& item : plan.excluded) document["excluded"].push_back(item_of(item));
  return document;
}

class Pruner {
 public:
  explicit Pruner(CacheLocation cache) : cache_(std::move(cache)) {}

  // The list of the report that the item belongs in, and the reason if it is not the plan's.
  std::pair<const char*, std::string> remove(const Json& item) {
    try {
      const CacheFile file = look_at(item.at("file"));
      if (file.status.kind == PathKind::missing) return {"missing", "it was already gone"};
      if (const char* why = why_kept(file, item)) return {"excluded", why};
      const std::string path = text(cache_.folder, "/", file.file);
      File claimed;
      if ((file.kind == CacheFileKind::lock || file.kind == CacheFileKind::temporary) &&
          !(claimed = claim(path, file.kind)))
        return {"excluded", kInProgress};
      // The engine goes first, so that it is never without the verdict of a failed sample check.
      if (!remove_file(path)) return {"missing", "it was already gone"};
      for (const Json& name : item.value("side_files", Json::array())) {
        const CacheFile side = look_at(name);
        if (side.kind == CacheFileKind::side_file && side.id == file.id && !why_untouchable(side))
          remove_file(text(cache_.folder, "/", side.file));
      }
      return {"removed", ""};
    } catch (const Error& failure) {
      if (failure.status == TENSORACLE_FILE_NOT_FOUND) return {"missing", "it was already gone"};
      return {"failed", failure.what()};
    }
  }

 private:
  // A plan is the caller's text, so its names are trusted no more than those in a folder.
  CacheFile look_at(const std::string& name) const {
    CacheFile file = classify_cache_file(name);
    file.status.kind = PathKind::other;
    if (file.kind == CacheFileKind::unknown) return file;
    file.status = path_status(text(cache_.folder, "/", parent_of(name)), Links::keep);
    if (file.status.kind == PathKind::folder)
      file.status = path_status(text(cache_.folder, "/", name), Links::keep);
    return file;
  }

  const char* why_kept(const CacheFile& file, const Json& item) {
    if (const char* why = why_untouchable(file)) return why;
    if (is_being_built(cache_.folder, file)) return kInProgress;
    if (const std::string modified = text(file.status.stamp.modified);
        item.value("modified", modified) != modified)
      return "used since the plan was made";
    return file.kind == CacheFileKind::plugin && is_used(file.id) ? "an entry uses it" : nullptr;
  }

  // Read afresh, since the entry that was to go with the library may have stayed, or another have come.
  bool is_used(const std::string& digest) const {
    for (const std::string& folder : cache_.search_order()) {
      for (const ListedEntry& entry :
           read_entries(folder, scan_cache_part(folder, "engines", Links::follow))) {
        if (entry.opaque || std::count(entry.digests.begin(), entry.digests.end(), digest)) return true;
      }
    }
    return false;
  }

  const CacheLocation cache_;
};

}  // namespace

tensoracle_status tensoracle_cache_plan_prune(const char* options, tensoracle_document** plan,
                                              tensoracle_error** error) {
  return guard(error, [&] {
    required(plan, "plan");
    const Json given = parse_cache_options(options);
    *plan =
        make_document(read_json(TENSORACLE_INVALID_ARGUMENT, "options", [&] { return make_plan(given); }));
  });
}

tensoracle_status tensoracle_cache_prune(const char* plan, tensoracle_document** report,
                                         tensoracle_error** error) {
  return guard(error, [&] {
    required(report, "report");
    const Json given = parse_json(required(plan, "plan"), TENSORACLE_INVALID_ARGUMENT, "the plan");
    read_json(TENSORACLE_INVALID_ARGUMENT, "the plan", [&] {
      Pruner pruner(locate_cache({{"cache_dir", given.at("path")}, {"cache_layers", given.at("layers")}}));
      Json done = {{"removed", Json::array()},
                   {"excluded", given.at("excluded")},
                   {"missing", Json::array()},
                   {"failed", Json::array()}};
      for (const Json& item : given.at("remove")) {
        const auto [outcome, reason] = pruner.remove(item);
        Json& listed = done[outcome].emplace_back(item);
        if (!reason.empty()) listed["reason"] = reason;
      }
      *report = make_document(std::move(done));
    });
  });
}
