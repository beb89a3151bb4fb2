// Deciding what a prune removes. No I/O happens here.
#pragma once

#include <map>
#include <optional>
#include <set>

#include "cache/inventory.hpp"

namespace tensoracle::core {

// An import adds a plugin library before the entry that uses it, so a library this new may yet find its use.
inline constexpr int64_t kGraceNanoseconds = 60'000'000'000;

struct CacheInventory {
  // The regular files of the writable cache whose names are recognised. A digest record's `id` is its digest.
  std::vector<CacheFile> files;
  std::vector<ListedEntry> entries;
  // Entries that are in use but are not the prune's to remove: those in layers, and those behind links.
  std::vector<ListedEntry> fixed_entries;
  // The files that belong to a build or a write in progress.
  std::set<std::string> busy;
  int64_t now = 0;
};

// Exactly one is set.
struct PruneRule {
  std::optional<double> unused_for;
  std::optional<uint64_t> max_size;
  // This many of each name, for each backend and target: the last to be built.
  std::optional<uint64_t> keep;
  std::optional<std::set<std::string>> keys;
};

struct PruneItem {
  const CacheFile* file;
  const ListedEntry* entry;  // null unless `file` is an entry
  const char* reason;

  uint64_t size() const { return entry ? entry->size() : file->status.stamp.size; }
};

// It points into the inventory.
struct PrunePlan {
  std::vector<PruneItem> remove, excluded;
  // Of entries, side files, plugin libraries and timing caches.
  uint64_t size = 0, size_after = 0;
};

inline constexpr const char* kInProgress = "a build or write is in progress";

PrunePlan plan_prune(const CacheInventory& inventory, const PruneRule& rule);

}  // namespace tensoracle::core
