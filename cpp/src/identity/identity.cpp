#include "identity/identity.hpp"

#include <algorithm>
#include <set>

#include "cuda/device.hpp"
#include "digest/sha256.hpp"
#include "platform/process.hpp"

namespace tensoracle::core {
namespace {

constexpr size_t kLongestValue = 160, kMostDifferences = 8;

std::string shortened(std::string words) {
  if (words.size() <= kLongestValue) return words;
  size_t end = kLongestValue;
  while (end && (words[end] & 0xc0) == 0x80) --end;  // not within a character
  return words.substr(0, end) + "...";
}

Json profile_json(const Profile& profile) {
  Json inputs = Json::object();
  for (const auto& [name, range] : profile)
    inputs[name] = {{"min", range.min}, {"opt", range.opt}, {"max", range.max}};
  return inputs;
}

std::string format_value(const Json& value) {
  if (value.is_null()) return "(none)";
  if (value.is_string()) {
    const auto& string = value.get_ref<const std::string&>();
    return string.size() == kKeyDigits && is_hex(string) ? string.substr(0, 12) : quote(string);
  }
  if (!value.is_structured()) return dump_json(value);
  std::string joined;
  for (const auto& item : value.items()) {
    joined += text(joined.empty() ? "" : ", ", value.is_object() ? quote(item.key()) + ": " : "",
                   format_value(item.value()));
  }
  if (value.is_object()) return "{" + joined + "}";
  const bool shape =
      std::all_of(value.begin(), value.end(), [](const Json& item) { return item.is_number_integer(); });
  return shape ? format_shape(value.get<Shape>()) : "[" + joined + "]";
}

void compare(const std::string& field, const Json& before, const Json& after,
             std::vector<Difference>& found) {
  // As text, because 1 and 1.0 are equal values that give different keys.
  if (dump_json(before) == dump_json(after)) return;
  const auto child = [&](const std::string& name) {
    const std::string quoted = quote(name);
    return text(field, field.empty() ? "" : ".", quoted.substr(1, quoted.size() - 2));
  };
  // An engine with no facts of a front end's differs from one with some in those alone.
  if (field == "model" && (before.is_null() || after.is_null()))
    return compare(field, before.is_null() ? Json::object() : before,
                   after.is_null() ? Json::object() : after, found);
  if (before.is_object() && after.is_object()) {
    std::set<std::string> names;
    for (const Json* side : {&before, &after}) {
      for (const auto& item : side->items()) names.insert(item.key());
    }
    for (const std::string& name : names)
      compare(child(name), before.value(name, Json()), after.value(name, Json()), found);
  } else if (before.is_array() && after.is_array() && before.size() == after.size() &&
             before.front().is_object()) {
    for (size_t index = 0; index < before.size(); ++index)
      compare(child(text(index)), before[index], after[index], found);
  } else if (before.is_array() && after.is_array() &&
             std::max(format_value(before).size(), format_value(after).size()) > kLongestValue) {
    // Cut short, two long lists would look the same.
    if (before.size() != after.size())
      found.push_back({field, text(before.size(), " items"), text(after.size(), " items")});
    for (size_t index = 0; index < std::min(before.size(), after.size()); ++index) {
      if (dump_json(before[index]) != dump_json(after[index]))
        return compare(child(text(index)), before[index], after[index], found);
    }
  } else {
    found.push_back({field, format_value(before), format_value(after)});
  }
}

}  // namespace

Json target_of(const Backend& backend, const Json& settings, const std::vector<int>& compute_capabilities,
               int device) {
  if (backend.is_rtx()) {
    return {{"compute_capabilities",
             compute_capabilities.empty() ? Json("default") : Json(compute_capabilities)}};
  }
  const std::string level = settings.value("hardware_compatibility", "");
  if (level == "ampere_plus") return {{"min_compute_capability", 80}};
  const Json kind = cuda::gpu_kind(cuda::resolve_device(device));
  return level.empty() ? kind : Json{{"compute_capability", kind.at("compute_capability")}};
}

Json platform_identity() { return {{"os", operating_system()}, {"cpu", cpu_architecture()}}; }

Json make_identity(const EngineDeclaration& declaration, ContentDigests digests, Json target) {
  // Tensors and creators are found by name, so the order of their files means nothing.
  std::sort(digests.weights.begin(), digests.weights.end());
  std::sort(digests.plugins.begin(), digests.plugins.end());
  Json identity = {
      {"schema", 1},
      {"name", declaration.name},
      {"graph", declaration.graph},
      {"weights", digests.weights},
      {"plugins", digests.plugins},
      {"inputs", profile_json(declaration.profiles.front())},
      {"settings", declaration.settings},
      {"backend", {{"name", declaration.backend.family()}, {"version", declaration.backend.version}}},
      {"platform", platform_identity()},
      {"target", std::move(target)},
  };
  for (size_t index = 1; index < declaration.profiles.size(); ++index) {
    identity["more_profiles"].push_back(profile_json(declaration.profiles[index]));
  }
  if (!digests.graph_files.empty()) identity["graph"]["files"] = digests.graph_files;
  if (!digests.network.empty()) identity["graph"]["network"] = digests.network;
  if (!declaration.model.empty()) identity["model"] = declaration.model;
  if (!digests.samples.empty()) identity["samples"] = digests.samples;
  return identity;
}

std::string key_of(const Json& identity) { return sha256_hex(dump_json(identity)); }

std::string structural_key(Json identity, const Json& record) {
  for (const char* field : {"name", "weights", "samples"}) identity.erase(field);
  identity["graph"] = record;
  // The record holds all that a front end's facts do to the network. It does not hold the axes' sizes.
  const Json dims = identity.value("model", Json::object()).value("dims", Json());
  identity.erase("model");
  if (!dims.is_null()) identity["dims"] = dims;
  return key_of(identity);
}

std::vector<Difference> differences(const Json& before, const Json& after) {
  std::vector<Difference> found;
  compare("", before, after, found);
  return found;
}

std::string format_differences(const std::vector<Difference>& found) {
  std::string joined;
  for (size_t index = 0; index < std::min(found.size(), kMostDifferences); ++index) {
    const Difference& item = found[index];
    joined += text(index ? "; " : "", shortened(item.field), ": ", shortened(item.before), " -> ",
                   shortened(item.after));
  }
  return found.size() > kMostDifferences ? text(joined, "; and ", found.size() - kMostDifferences, " more")
                                         : joined;
}

}  // namespace tensoracle::core
