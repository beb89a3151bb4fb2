#include "store/fingerprint.hpp"

#include "identity/identity.hpp"

namespace tensoracle::core {
namespace {

Json shared_fields(const Json& record, const Json& other) {
  Json shared = Json::object();
  for (const auto& field : record.items()) {
    if (other.contains(field.key())) shared[field.key()] = field.value();
  }
  return shared;
}

std::string first_difference(const char* what, const Json& stored, const Json& current) {
  const auto label = [&](size_t index, const Json& record) {
    return text(what, " ", index, " (", quote(record.value("name", "")), ")");
  };
  const size_t common = std::min(stored.size(), current.size());
  for (size_t index = 0; index < common; ++index) {
    const auto found = differences(shared_fields(stored.at(index), current.at(index)),
                                   shared_fields(current.at(index), stored.at(index)));
    if (!found.empty()) return text(label(index, current.at(index)), " differs: ", format_differences(found));
  }
  if (current.size() > common) return label(common, current.at(common)) + " is new";
  return stored.size() > common ? label(common, stored.at(common)) + " is gone" : "";
}

}  // namespace

std::string first_network_difference(const Json& stored, const Json& current) {
  const std::string layer = first_difference("layer", stored.at("layers"), current.at("layers"));
  return layer.empty() ? first_difference("input or output", stored.at("tensors"), current.at("tensors"))
                       : layer;
}

}  // namespace tensoracle::core
