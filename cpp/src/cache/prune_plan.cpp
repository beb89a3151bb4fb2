#include "cache/prune_plan.hpp"

#include <algorithm>
#include <tuple>

namespace tensoracle::core {
namespace {

using Kind = CacheFileKind;

// The entries that `keep` later builds have replaced. One whose header cannot be read has no known age.
std::set<const ListedEntry*> superseded_entries(const std::vector<ListedEntry>& entries, uint64_t keep) {
  std::vector<const ListedEntry*> latest_first;
  for (const ListedEntry& entry : entries) {
    if (entry.problem.empty()) latest_first.push_back(&entry);
  }
  const auto order = [](const ListedEntry* entry) {
    return std::tie(entry->built, entry->engine.status.stamp.modified, entry->engine.id);
  };
  std::sort(latest_first.begin(), latest_first.end(), [&](auto* a, auto* b) { return order(a) > order(b); });
  // A build replaces none that other machines need.
  std::map<std::tuple<std::string, Json, Json, Json, Json>, uint64_t> seen;
  std::set<const ListedEntry*> superseded;
  for (const ListedEntry* entry : latest_first) {
    if (entry->in_pipeline) continue;
    if (++seen[{entry->name, entry->part, entry->backend, entry->target, entry->platform}] > keep)
      superseded.insert(entry);
  }
  return superseded;
}

class PrunePlanner {
 public:
  explicit PrunePlanner(const CacheInventory& inventory) : inventory_(inventory) {
    for (const auto* entries : {&inventory.entries, &inventory.fixed_entries}) {
      for (const ListedEntry& entry : *entries) {
        for (const std::string& digest : entry.digests) ++users_[digest];
        opaque_ += entry.opaque;
      }
    }
    for (const ListedEntry& entry : inventory.fixed_entries) fixed_keys_.insert(entry.engine.id);
    std::set<std::string_view> attached;
    for (const ListedEntry& entry : inventory.entries) {
      aged_.push_back({&entry.engine, &entry, ""});
      for (const CacheFile& side : entry.side_files) attached.insert(side.file);
    }
    for (const CacheFile& file : inventory.files) {
      if (file.kind == Kind::timings || (file.kind == Kind::side_file && !attached.count(file.file)))
        aged_.push_back({&file, nullptr, ""});
      if (file.kind == Kind::plugin || file.kind == Kind::digest) dependents_.emplace(file.id, &file);
      if (counts(file)) plan_.size += file.status.stamp.size;
    }
    plan_.size_after = plan_.size;
    const auto order = [&](const PruneItem& item) {
      return std::tuple(!is_orphan(item), item.file->status.stamp.modified,
                        std::string_view(item.file->file));
    };
    std::sort(aged_.begin(), aged_.end(), [&](const auto& a, const auto& b) { return order(a) < order(b); });
  }

  PrunePlan plan(const PruneRule& rule) && {
    if (!rule.keys) clear_leftovers();
    if (rule.keep) superseded_ = superseded_entries(inventory_.entries, *rule.keep);
    for (PruneItem item : aged_) {
      item.reason = verdict(item, rule);
      if (item.reason && take(item) && item.entry) release(*item.entry);
    }
    // Libraries that were kept for the sake of an unreadable entry may be free now.
    if (!rule.keys) clear_dependents(dependents_.begin(), dependents_.end());
    return std::move(plan_);
  }

 private:
  using Dependents = std::multimap<std::string, const CacheFile*>;

  static bool counts(const CacheFile& file) {
    return file.kind != Kind::digest && file.kind != Kind::lock && file.kind != Kind::temporary;
  }

  // Its engine may still be somewhere: a file loaded by path, or a layer that this process was not told of.
  bool is_orphan(const PruneItem& item) const {
    return item.file->kind == Kind::side_file && !fixed_keys_.count(item.file->id);
  }

  double age(const CacheFile& file) const {
    return static_cast<double>(inventory_.now) - static_cast<double>(file.status.stamp.modified);
  }

  // Null if the item stays.
  const char* verdict(const PruneItem& item, const PruneRule& rule) const {
    if (rule.keys) return rule.keys->count(item.file->id) ? "asked for" : nullptr;
    if (rule.keep) return superseded_.count(item.entry) ? "later builds are kept" : nullptr;
    if (rule.max_size) return plan_.size_after > *rule.max_size ? "over the size limit" : nullptr;
    // A layer records no use, so nothing says that the side files of its entries are idle.
    if (item.file->kind == Kind::side_file && !is_orphan(item)) return nullptr;
    return age(*item.file) >= *rule.unused_for * 1e9 ? "unused" : nullptr;
  }

  bool take(PruneItem item) {
    if (inventory_.busy.count(item.file->file)) {
      plan_.excluded.push_back({item.file, item.entry, kInProgress});
      return false;
    }
    plan_.remove.push_back(item);
    if (counts(*item.file)) plan_.size_after -= item.size();
    return true;
  }

  void clear_leftovers() {
    for (const CacheFile& file : inventory_.files) {
      if (file.kind == Kind::lock || file.kind == Kind::temporary)
        take({&file, nullptr, "left by a process that died"});
    }
    clear_dependents(dependents_.begin(), dependents_.end());
  }

  void release(const ListedEntry& entry) {
    opaque_ -= entry.opaque;
    for (const std::string& digest : entry.digests) {
      --users_[digest];
      clear_dependents(dependents_.lower_bound(digest), dependents_.upper_bound(digest));
    }
  }

  void clear_dependents(Dependents::iterator at, const Dependents::iterator end) {
    while (at != end) {
      const CacheFile& file = *at->second;
      const bool unused = opaque_ == 0 && users_[file.id] == 0 && age(file) >= kGraceNanoseconds;
      if (unused) take({&file, nullptr, "no entry uses it"});
      at = unused ? dependents_.erase(at) : std::next(at);
    }
  }

  const CacheInventory& inventory_;
  PrunePlan plan_;
  // What goes by its time of use, in the order of removal.
  std::vector<PruneItem> aged_;
  // Plugin libraries and digest records, which stay for as long as an entry has their digest.
  Dependents dependents_;
  std::map<std::string, size_t> users_;
  std::set<std::string> fixed_keys_;
  std::set<const ListedEntry*> superseded_;
  size_t opaque_ = 0;
};

}  // namespace

PrunePlan plan_prune(const CacheInventory& inventory, const PruneRule& rule) {
  return PrunePlanner(inventory).plan(rule);
}

}  // namespace tensoracle::core
