#include "store/fingerprint.hpp"

#include <algorithm>

#include "digest/content_digest.hpp"
#include "identity/identity.hpp"
#include "platform/folder.hpp"

namespace tensoracle::core {
namespace {

std::string label(const char* what, size_t index, const Json& fields) {
  return text(what, " ", index, " (", quote(fields.value("name", "")), ")");
}

Json shared_fields(const Json& record, const Json& other) {
  Json shared = Json::object();
  for (const auto& field : record.items()) {
    if (other.contains(field.key())) shared[field.key()] = field.value();
  }
  trim_transposes(shared);
  return shared;
}

std::string first_difference(const char* what, const Json& stored, const Json& current, bool complete) {
  const size_t common = std::min(stored.size(), current.size());
  for (size_t index = 0; index < common; ++index) {
    const Json &before = stored.at(index), &after = current.at(index);
    if (before == after) continue;
    const auto found = complete ? differences(before, after)
                                : differences(shared_fields(before, after), shared_fields(after, before));
    if (!found.empty()) return text(label(what, index, after), " differs: ", format_differences(found));
  }
  if (current.size() > common) return label(what, common, current.at(common)) + " is new";
  return stored.size() > common ? label(what, common, stored.at(common)) + " is gone" : "";
}

Json by_name(const Json& details) {
  Json named = Json::object();
  for (Json fields : details) {
    const std::string name = fields.at("name");
    fields.erase("name");
    named[name] = std::move(fields);
  }
  return named;
}

// A record with the fields that format 1 had as well.
Json with_earlier_fields(const Network& network) {
  Json record = network.record(Network::Values::digest);
  const Json& layers = network.description().at("layers");
  for (size_t index = 0; index < layers.size(); ++index) {
    Json& fields = record["layers"][index];
    for (const auto& [field, value] : layers[index].get_ref<const Json::object_t&>()) {
      if (!value.is_object() || field == "earlier") continue;
      const Constant constant(value);
      fields[field + "_bytes"] =
          text(tensoracle_dtype_name(constant.dtype), " ", network.digest_of(constant).substr(0, 16));
    }
    const Json earlier = layers[index].value("earlier", Json::object());
    for (const auto& [field, value] : earlier.get_ref<const Json::object_t&>()) {
      if (!value.is_array()) {
        fields[field] = value;
        continue;
      }
      std::string chain;
      for (const Json& constant : value)
        chain = content_digest(chain + network.digest_of(Constant(constant)));
      fields[field] = chain;
    }
  }
  return record;
}

// Format 1 has the values of a type that NumPy lacks only if they came through as_weights, and has them under
// the layer that was added next: their own, or the one after it.
bool was_handed_over(const Json& layers, size_t index, const Constant& constant) {
  for (size_t near = index; near < std::min(index + 2, layers.size()); ++near) {
    for (const Json& held : layers[near].value("/earlier/values"_json_pointer, Json::array())) {
      if (Constant(held).bytes.data() == constant.bytes.data()) return true;
    }
  }
  return false;
}

std::string unrecorded_field(const Json& stored, const Json& layers, size_t index) {
  const Json& layer = layers.at(index);
  if (layer.contains("unreadable")) return layer.at("unreadable");
  for (const auto& [field, value] : layer.get_ref<const Json::object_t&>()) {
    if (field == "earlier" || ends_with(field, "metadata") || ends_with(field, ".name")) continue;
    // With one loop or conditional, there is no doubt which a layer belongs to.
    if ((field == "loop" || field == "conditional") && value == "0") continue;
    if (!stored.contains(field)) return "the " + field;
    if (!value.is_object()) continue;
    const Constant constant(value);
    if (constant.count && !constant.has_numpy_type() && !was_handed_over(layers, index, constant))
      return "the values of the " + field;
  }
  return "";
}

}  // namespace

Json stored_record(const EngineFile& file, const std::string& path) {
  return parse_json(file.section("network"), TENSORACLE_CORRUPT_ENGINE,
                    "the network record of " + quote(path));
}

std::string first_network_difference(const Json& stored, const Json& current) {
  const bool complete = is_complete(stored) && is_complete(current);
  for (const auto& [what, part] : {std::pair{"layer", "layers"}, {"input or output", "tensors"}}) {
    const std::string found = first_difference(what, stored.at(part), current.at(part), complete);
    if (!found.empty()) return found;
  }
  if (!complete) return "";
  const auto rest = [](const Json& record) {
    return Json{{"tensor", by_name(record.at("details"))}, {"network", record.at("network").at(0)}};
  };
  return format_differences(differences(rest(stored), rest(current)));
}

std::string first_network_difference(const Json& stored, const Network& current) {
  const bool translated = !is_complete(stored) && is_complete(current.description());
  return first_network_difference(
      stored, translated ? with_earlier_fields(current) : current.record(Network::Values::digest));
}

std::string first_unrecorded(const Json& stored, const Network& current) {
  const Json earlier = with_earlier_fields(current);
  const Json& layers = current.description().at("layers");
  for (size_t index = 0; index < layers.size(); ++index) {
    const Json& before = stored.at("layers").at(index);
    for (const auto& field : before.items()) {
      if (!earlier.at("layers").at(index).contains(field.key()))
        return text("whether ", label("layer", index, before), " still has its ", field.key());
    }
    const std::string field = unrecorded_field(before, layers, index);
    if (!field.empty()) return text(field, " of ", label("layer", index, before));
  }
  if (current.has_ambiguous_names()) return "which of the tensors with one name a layer takes";
  for (const Json& tensor : earlier.at("details")) {
    for (const auto& field : tensor.items()) {
      if (field.key() != "name" && field.key() != "dimension_names")
        return text("the ", field.key(), " of ", quote(tensor.value("name", "")));
    }
  }
  const Json& network = earlier.at("network").at(0);
  return network.contains("calls") ? "the calls " + quote(network.value("calls", "")) : "";
}

}  // namespace tensoracle::core
