#include "store/search.hpp"

#include <algorithm>
#include <set>
#include <tuple>

#include "abi/log.hpp"
#include "identity/identity.hpp"
#include "platform/folder.hpp"
#include "store/fingerprint.hpp"

namespace tensoracle::core {
namespace {

struct FoundEntries {
  std::vector<Candidate> readable;
  std::vector<Error> failures;
};

FoundEntries candidates(const CacheLocation& cache, const std::string& name, const std::string& key_prefix) {
  FoundEntries found;
  const std::string slug = slug_of(name);
  for (const std::string& folder : cache.search_order()) {
    std::vector<std::string> names;
    guard(nullptr, [&] { names = list_folder(folder + "/engines"); });
    for (const std::string& file_name : names) {
      const auto parts = starts_with(file_name, slug) ? parse_entry_file_name(file_name) : std::nullopt;
      if (!parts || parts->kind != "engine" || (!name.empty() && parts->slug != slug) ||
          !starts_with(parts->key, key_prefix))
        continue;
      try {
        const File file(folder + "/engines/" + file_name);
        const Json header = read_engine_head(file).header;
        if (header.at("kind") != "engine" || header.at("key") != parts->key) continue;
        if (!name.empty() && header.at("identity").at("name") != name) continue;
        found.readable.push_back({file.path(), parts->key, header.at("identity"), file.stamp().modified,
                                  build_time(header), header.at("build").value("structure", Json())});
      } catch (const Error& failure) {
        found.failures.push_back(failure);
      }
    }
  }
  return found;
}

// Empty if the entry's record cannot be read.
std::string explain_network(const std::string& path, const Json& record) {
  std::string found;
  guard(nullptr, [&] {
    found = first_network_difference(stored_record(EngineFile(File(path), "engine"), path), record);
  });
  return found;
}

// Leaves the copies of the entry that was built last. Ties are broken as a prune breaks them.
void narrow_to_latest(std::vector<const Candidate*>& found) {
  if (found.empty()) return;
  const auto earlier = [](const Candidate* a, const Candidate* b) {
    return std::tie(a->built, a->last_use, a->key) < std::tie(b->built, b->last_use, b->key);
  };
  const std::string& key = (*std::max_element(found.begin(), found.end(), earlier))->key;
  const auto other = [&](const Candidate* candidate) { return candidate->key != key; };
  found.erase(std::remove_if(found.begin(), found.end(), other), found.end());
}

// Entries of one name may be of several kinds, as a pipeline's engines and its decisions are. Another kind
// has another version, and differs in few fields only because it lacks whole groups of them.
std::pair<bool, size_t> distance_of(const std::vector<Difference>& found) {
  const auto is_version = [](const Difference& one) { return one.field == "graph.version"; };
  return {found.size() > 1 && std::any_of(found.begin(), found.end(), is_version), found.size()};
}

}  // namespace

std::vector<Candidate> entries_named(const CacheLocation& cache, const std::string& name) {
  return candidates(cache, name, "").readable;
}

std::string explain_miss(const CacheLocation& cache, const Json& identity, const Json& record) {
  const std::string name = identity.at("name");
  std::vector<Difference> nearest;
  Candidate nearest_entry{};
  for (Candidate& candidate : entries_named(cache, name)) {
    std::vector<Difference> found = differences(candidate.identity, identity);
    if (found.empty()) continue;
    if (nearest.empty() || distance_of(found) < distance_of(nearest) ||
        (distance_of(found) == distance_of(nearest) && candidate.last_use > nearest_entry.last_use)) {
      nearest = std::move(found);
      nearest_entry = std::move(candidate);
    }
  }
  if (nearest.empty()) return "no entry named " + quote(name);
  const auto digests = std::find_if(nearest.begin(), nearest.end(),
                                    [](const Difference& item) { return item.field == "graph.network"; });
  const bool comparable = digests != nearest.end() && !record.is_null() &&
                          nearest_entry.identity.contains("/graph/network"_json_pointer);
  const std::string layer = comparable ? explain_network(nearest_entry.path, record) : "";
  if (layer.empty()) return format_differences(nearest);
  nearest.erase(digests);
  return nearest.empty() ? layer : text(format_differences(nearest), "; ", layer);
}

std::vector<std::string> entries_of_structure(const CacheLocation& cache, const std::string& structure) {
  std::vector<Candidate> found = candidates(cache, "", "").readable;
  std::sort(found.begin(), found.end(), [](const auto& a, const auto& b) { return a.built > b.built; });
  std::vector<std::string> paths;
  for (const Candidate& candidate : found) {
    if (candidate.structure == structure) paths.push_back(candidate.path);
  }
  return paths;
}

std::unique_ptr<tensoracle_entry> find_entry(const CacheLocation& cache, const std::string& name,
                                             const std::string& key_prefix, bool latest,
                                             const Backend& backend, int device) {
  if (name.empty() && key_prefix.empty()) fail(TENSORACLE_INVALID_ARGUMENT, "give a path, a name or a key");
  const std::string wanted =
      name.empty() ? "with key " + quote(key_prefix)
                   : text("named ", quote(name), key_prefix.empty() ? "" : " with key " + quote(key_prefix));
  FoundEntries found = candidates(cache, name, key_prefix);
  std::vector<const Candidate*> loadable;
  std::string refusals;
  for (const Candidate& candidate : found.readable) {
    const std::string why = incompatibility(candidate.identity, backend, device);
    if (!why.empty()) refusals += text("\n  ", candidate.key.substr(0, 12), ": ", why);
    if (!why.empty()) continue;
    loadable.push_back(&candidate);
  }
  if (latest) narrow_to_latest(loadable);
  std::set<std::string> keys;
  for (const Candidate* candidate : loadable) keys.insert(candidate->key.substr(0, 12));
  // Choosing among several, or beside one that cannot be read, could serve an engine that its owner has
  // replaced.
  if (keys.size() > 1) {
    throw Error(TENSORACLE_INVALID_ARGUMENT,
                text(keys.size(), " entries ", wanted,
                     " can be loaded here: ", format_names({keys.begin(), keys.end()}),
                     ". Give the key of one, ask for the latest, or remove the others."),
                "ambiguous");
  }
  for (const Error& failure : found.failures) {
    if (loadable.empty() ||
        std::string_view(failure.what()).find(loadable.front()->key) == std::string_view::npos)
      throw failure;
  }
  for (const Candidate* candidate : loadable) {
    try {
      return std::make_unique<tensoracle_entry>(candidate->path, cache);
    } catch (const Error& failure) {
      if (candidate == loadable.back()) throw;
      log_warning(failure.what(), "; trying another copy");
    }
  }
  if (!refusals.empty())
    fail(TENSORACLE_INCOMPATIBLE_ENGINE, "no entry ", wanted, " can be loaded here:", refusals);
  fail(TENSORACLE_CACHE_MISS, "there is no entry ", wanted, " in ", format_names(cache.search_order()));
}

}  // namespace tensoracle::core
