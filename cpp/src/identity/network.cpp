#include "identity/network.hpp"

#include <algorithm>
#include <set>
#include <sstream>

#include "digest/content_digest.hpp"
#include "platform/threads.hpp"

namespace tensoracle::core {
namespace {

// Above this, a constant's digest keeps several cores busy by itself.
constexpr size_t kLargeConstant = 32 << 20;
// Below this in all, starting threads takes longer than hashing.
constexpr size_t kWorthThreads = 2 << 20;

// These are for the core, and are not fields of the layer.
bool is_remark(const std::string& field) { return field == "earlier" || field == "unreadable"; }

// Shapes, indices, masks and scalars say what a network computes, whichever checkpoint it has.
bool is_structural(const Constant& constant) {
  return constant.count <= 1 || constant.dtype == TENSORACLE_INT32 || constant.dtype == TENSORACLE_INT64 ||
         constant.dtype == TENSORACLE_BOOL;
}

[[noreturn]] void ask_for_version(const std::string& cause) {
  throw Error(TENSORACLE_INVALID_ARGUMENT,
              text("with no graph_version, a graph is known by its network, but ", cause,
                   ". Give it a graph_version, and change that whenever the graph changes."),
              "uncovered");
}

std::string trimmed_permutation(const std::string& listed) {
  std::istringstream words(listed);
  Shape axes, longest;
  int64_t axis = 0;
  // Each number follows a bracket or a comma.
  for (char separator; words >> separator >> axis;) {
    if (axis < 0 || std::count(axes.begin(), axes.end(), axis)) break;
    axes.push_back(axis);
    const auto last = static_cast<int64_t>(axes.size()) - 1;
    if (axis != last && *std::max_element(axes.begin(), axes.end()) == last) longest = axes;
  }
  return format_shape(longest);
}

}  // namespace

void trim_transposes(Json& fields) {
  for (const char* name :
       {"first_transpose", "second_transpose", "first_transpose_order", "second_transpose_order"}) {
    if (const auto found = fields.find(name); found != fields.end()) *found = trimmed_permutation(*found);
  }
}

Constant::Constant(const Json& description)
    : dtype(tensoracle_dtype_from_name(description.at("dtype").get_ref<const std::string&>().c_str())),
      count(description.at("count")) {
  const auto* data = reinterpret_cast<const char*>(description.at("address").get<uintptr_t>());
  if (dtype == TENSORACLE_DTYPE_UNKNOWN || count >> 56 || (count && !data))
    fail(TENSORACLE_INVALID_ARGUMENT, "the network has an impossible constant: ", dump_json(description));
  if (count) bytes = {data, (count * tensoracle_dtype_bits(dtype) + 7) / 8};
}

bool Constant::has_numpy_type() const {
  return dtype == TENSORACLE_FLOAT32 || dtype == TENSORACLE_FLOAT16 || dtype == TENSORACLE_INT64 ||
         dtype == TENSORACLE_INT32 || dtype == TENSORACLE_INT8 || dtype == TENSORACLE_UINT8 ||
         dtype == TENSORACLE_BOOL;
}

Network::Network(Json description, const tensoracle_weights& weights)
    : description_(std::move(description)), weights_(weights) {
  if (is_complete(description_)) label_tensors();
}

void Network::label_tensors() {
  std::set<std::string> taken;
  for (const Json& tensor : description_.at("all_tensors")) {
    std::string label = tensor.at("name");
    // A record joins labels with commas, and has an empty one for an input that is not connected.
    const bool unclear = label.empty() || label.find(", ") != label.npos;
    if (unclear || taken.count(label)) {
      ambiguous_ = true;
      do {
        label += text("#", labels_.size());
      } while (taken.count(label));
    }
    taken.insert(label);
    labels_.push_back(std::move(label));
  }
}

void Network::require_complete() const {
  if (!is_complete(description_)) ask_for_version("the description of the network is not of format 2");
  if (const Json& whole = description_.at("network"); whole.contains("unreadable"))
    ask_for_version("TensorRT does not tell " + whole.at("unreadable").get<std::string>());
  const Json& layers = description_.at("layers");
  for (size_t index = 0; index < layers.size(); ++index) {
    if (!layers[index].contains("unreadable")) continue;
    ask_for_version(text("TensorRT does not tell ", layers[index].at("unreadable").get<std::string>(),
                         " of layer ", index, " (", quote(layers[index].value("name", "")), ")"));
  }
}

bool Network::is_read(const Constant& constant, Values values) const {
  if (values == Values::digest) return true;
  return !weights_.locate(constant.bytes) && (values == Values::place || is_structural(constant));
}

const std::string& Network::digest_of(const Constant& constant) const {
  std::string& digest = digests_[{constant.bytes.data(), constant.bytes.size()}];
  if (digest.empty()) digest = content_digest(constant.bytes);
  return digest;
}

// Most constants are too small to share out, so each core takes whole ones.
void Network::hash_constants(Values values) const {
  std::vector<std::pair<std::string_view, std::string*>> pending;
  size_t total = 0;
  for (const Json& layer : description_.at("layers")) {
    for (const auto& [field, value] : layer.get_ref<const Json::object_t&>()) {
      if (!value.is_object() || is_remark(field)) continue;
      const Constant constant(value);
      if (constant.bytes.size() > kLargeConstant || !is_read(constant, values)) continue;
      const auto [slot, added] = digests_.try_emplace({constant.bytes.data(), constant.bytes.size()});
      if (!added) continue;
      pending.emplace_back(constant.bytes, &slot->second);
      total += constant.bytes.size();
    }
  }
  parallel_for(pending.size(), total < kWorthThreads ? 1 : 0,
               [&](size_t index) { *pending[index].second = content_digest(pending[index].first, 1); });
}

Json Network::constants() const {
  hash_constants(Values::digest);
  Json listed = Json::array();
  std::map<std::pair<const char*, size_t>, size_t> memories;
  const Json& layers = description_.at("layers");
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    for (const auto& [field, value] : layers[layer].get_ref<const Json::object_t&>()) {
      if (!value.is_object() || is_remark(field)) continue;
      const Constant constant(value);
      if (!constant.count) continue;
      const auto memory =
          memories.try_emplace({constant.bytes.data(), constant.bytes.size()}, memories.size());
      listed.push_back({{"layer", layer},
                        {"field", field},
                        {"digest", digest_of(constant)},
                        {"memory", memory.first->second}});
    }
  }
  return listed;
}

Json Network::fields_of(const Json& described, Values values) const {
  Json fields = Json::object();
  for (const auto& [field, value] : described.get_ref<const Json::object_t&>()) {
    if (is_remark(field)) continue;
    if (value.is_array()) {
      std::string joined;
      for (size_t index = 0; index < value.size(); ++index) {
        if (index) joined += ", ";
        if (value[index].is_null()) continue;
        const size_t number = value[index];
        if (number >= labels_.size()) fail(TENSORACLE_INVALID_ARGUMENT, "the network has no tensor ", number);
        joined += labels_[number];
      }
      fields[field] = std::move(joined);
    } else if (value.is_object()) {
      const Constant constant(value);
      if (constant.count)
        fields[field + "_type"] = text(constant.count, " of ", tensoracle_dtype_name(constant.dtype));
      // For other types, format 1 has something else under the plain name.
      Json& content = fields[constant.has_numpy_type() ? field : field + "_values"];
      if (is_read(constant, values)) {
        content = digest_of(constant);
      } else if (const auto place = weights_.locate(constant.bytes)) {
        // The identity has the files' digests, and no two files have a tensor of one name.
        content = text(place->tensor->name, " from byte ", place->offset);
      } else {
        content = "derived";
      }
    } else {
      fields[field] = value.get<std::string>();
    }
  }
  trim_transposes(fields);
  return fields;
}

Json Network::record(Values values) const {
  if (!is_complete(description_)) return description_;
  hash_constants(values);
  Json layers = Json::array(), details = Json::array();
  for (const Json& layer : description_.at("layers")) layers.push_back(fields_of(layer, values));
  const Json& tensors = description_.at("all_tensors");
  for (size_t index = 0; index < tensors.size(); ++index) {
    if (tensors[index].size() == 1) continue;
    details.push_back(fields_of(tensors[index], values));
    details.back()["name"] = labels_[index];
  }
  return {{"format", kNetworkFormat},
          {"tensors", description_.at("tensors")},
          {"fp32_products", description_.value("fp32_products", false)},
          {"layers", std::move(layers)},
          {"details", std::move(details)},
          {"network", Json::array({fields_of(description_.at("network"), values)})}};
}

}  // namespace tensoracle::core
