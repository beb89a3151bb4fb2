#include "store/early_entry.hpp"

#include <algorithm>

#include "platform/folder.hpp"
#include "store/search.hpp"

namespace tensoracle::core {

// A failure loses only the head start: the look-up meets it again, and reports it.
void EarlyEntry::start(const CacheLocation& cache, const std::string& name,
                       std::vector<std::string> weights) {
  std::sort(weights.begin(), weights.end());
  const auto verify = [=] {
    Candidate last{};
    for (Candidate& candidate : entries_named(cache, name)) {
      const Json& identity = candidate.identity;
      const bool likely = identity.at("graph").contains("network") && identity.at("weights") == Json(weights);
      if (likely && candidate.last_use >= last.last_use) last = std::move(candidate);
    }
    if (last.path.empty()) return Verified{};
    return Verified{path_status(last.path).stamp, std::make_unique<tensoracle_entry>(last.path, cache)};
  };
  guard(nullptr, [&] { pending_ = std::async(std::launch::async, verify); });
}

std::unique_ptr<tensoracle_entry> EarlyEntry::take(const std::string& path) {
  if (pending_.valid()) guard(nullptr, [&] { verified_ = pending_.get(); });
  const bool same =
      verified_.entry && verified_.entry->path == path && path_status(path).stamp == verified_.stamp;
  return same ? std::move(verified_.entry) : nullptr;
}

}  // namespace tensoracle::core
