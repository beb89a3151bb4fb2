#include "store/adoption.hpp"

#include <algorithm>

#include "abi/log.hpp"
#include "identity/identity.hpp"
#include "store/fingerprint.hpp"
#include "store/search.hpp"
#include "store/side_file.hpp"

namespace tensoracle::core {
namespace {

void drop_class_attributes(Json& params) {
  if (params.is_object()) params.erase("$attributes");
  if (!params.is_structured()) return;
  for (Json& value : params) drop_class_attributes(value);
}

// What both releases put into an identity.
Json common_part(Json identity) {
  Json& graph = identity["graph"];
  if (!graph.is_object()) return identity;
  for (const char* field : {"network", "products", "source", "arguments"}) graph.erase(field);
  if (graph.contains("params")) drop_class_attributes(graph["params"]);
  return identity;
}

bool by_network(const Json& identity) { return identity.at("graph").contains("network"); }

bool comes_into_question(const Json& stored, const Json& wanted) {
  const Json common = common_part(wanted);
  if (!by_network(wanted)) return dump_json(stored) == dump_json(common);
  return stored.contains("/graph/source"_json_pointer) && dump_json(common_part(stored)) == dump_json(common);
}

bool names_dimensions(const Network& network) {
  const Json& tensors = network.description().at("all_tensors");
  return std::any_of(tensors.begin(), tensors.end(),
                     [](const Json& tensor) { return tensor.contains("dimension_names"); });
}

// The side file. A network has one key, so there is one for an entry; a version may go with several params.
class Note {
 public:
  Note(const tensoracle_entry& entry, const Json& identity)
      : entry_(entry),
        wanted_(by_network(identity) ? identity.at("graph").at("network") : Json(key_of(identity))),
        tag_(tag_of(by_network(identity) ? Json("network") : wanted_)) {}

  // Empty if this build of the entry has not been adopted.
  std::optional<bool> agrees() const {
    for (const std::string& folder : entry_.cache.search_order()) {
      const auto note = read_side_file(path_in(folder), "adoption", folder == entry_.cache.folder);
      if (note && note->header().value("engine_checksum", Json()) == entry_.file.head().checksum)
        return note->header().value("adopted_as", Json()) == wanted_;
    }
    return {};
  }

  void write() const {
    guard(nullptr, [&] { make_cache_folder(entry_.cache.folder, "engines"); });
    write_side_file(
        path_in(entry_.cache.folder), "adoption",
        {{"key", entry_.key()}, {"engine_checksum", entry_.file.head().checksum}, {"adopted_as", wanted_}},
        "");
  }

 private:
  std::string path_in(const std::string& folder) const {
    return text(folder, "/engines/", slug_of(entry_.name()), ".", entry_.key(), ".", tag_, ".adoption");
  }

  const tensoracle_entry& entry_;
  const Json wanted_;
  const std::string tag_;
};

// Why the entry's record does not show that it holds `network`; empty if it does.
std::string doubt(const Json& stored, const Network& network, const EngineDeclaration& declaration) {
  const std::string difference = first_network_difference(stored, network);
  if (!difference.empty() || !declaration.by_network()) return difference;
  std::string unseen = first_unrecorded(stored, network);
  // These change which inputs an engine takes, and never an answer: worth a build, but not a failure to
  // start.
  if (unseen.empty() && !declaration.no_build && names_dimensions(network)) unseen = "the dimensions' names";
  return unseen.empty() ? "" : "its record does not show " + unseen;
}

}  // namespace

bool had_another_key(const Json& identity) {
  return by_network(identity) ||
         (identity.at("graph").contains("version") && common_part(identity) != identity);
}

Adoption adopt(const EngineDeclaration& declaration, const Json& identity,
               const std::function<const Network*()>& network) {
  Adoption result;
  if (!had_another_key(identity)) return result;
  for (const Candidate& candidate : entries_named(declaration.cache, declaration.name)) {
    if (!comes_into_question(candidate.identity, identity)) continue;
    std::unique_ptr<tensoracle_entry> entry;
    Json stored;
    const auto read = [&] {
      entry = std::make_unique<tensoracle_entry>(candidate.path, declaration.cache);
      stored = stored_record(entry->file, entry->path);
    };
    if (guard(nullptr, read) != TENSORACLE_OK || is_complete(stored)) continue;
    const std::string label = text("entry ", candidate.key.substr(0, 12), " of an earlier release");
    // Worth a build, but not a failure to start.
    if (identity.at("graph").contains("products") && !declaration.no_build) {
      result.obstacle = text(label, " does not serve: its fp32 matrix products are in TF32");
      continue;
    }
    const Note note(*entry, identity);
    const std::optional<bool> agrees = note.agrees();
    // With a backend that can define no network, the version has to vouch for the entry, as it used to.
    if (const Network* current = agrees.value_or(false) ? nullptr : network()) {
      std::string why = read_json(TENSORACLE_CORRUPT_ENGINE, "the network record of " + quote(entry->path),
                                  [&] { return doubt(stored, *current, declaration); });
      if (why.empty() && agrees.has_value()) why = "it has been adopted for another network";
      if (!why.empty()) {
        result.obstacle = text(label, " does not serve: ", why);
        continue;
      }
      note.write();
      log_info("adopted ", label, " for ", quote(declaration.name), ": its recorded network matches");
    }
    result.entry = std::move(entry);
    break;
  }
  return result;
}

}  // namespace tensoracle::core
