// The fields of one layer's record. Each has the name and the text that Python gives it, so that a network
// has one fingerprint in both languages.
#pragma once

#include <NvInfer.h>

#include <unordered_map>

#include "tensoracle/detail/data_type.hpp"
#include "tensoracle/detail/enum_name.hpp"
#include "tensoracle/detail/json.hpp"

namespace tensoracle::detail {

// Numbers objects as they are first seen.
template <class T>
class numbering {
 public:
  std::optional<size_t> operator()(T* item) {
    if (!item) return {};
    const auto [known, added] = numbers_.emplace(item, seen.size());
    if (added) seen.push_back(item);
    return known->second;
  }

  std::vector<T*> seen;

 private:
  std::unordered_map<T*, size_t> numbers_;
};

struct network_numbering {
  numbering<nvinfer1::ITensor> tensors;
  numbering<nvinfer1::ILoop> loops;
  numbering<nvinfer1::IIfConditional> conditionals;
};

class layer_fields {
 public:
  explicit layer_fields(network_numbering& known) : numbers(known) {}

  template <class T>
  void put(const std::string& field, T value) {
    if constexpr (std::is_enum_v<T>) {
      fields[field] = enum_name(value);
      earlier[field + "_number"] = std::to_string(static_cast<int>(value));
    } else if constexpr (std::is_same_v<T, bool>) {
      fields[field] = value ? "True" : "False";
    } else if constexpr (std::is_integral_v<T>) {
      fields[field] = std::to_string(value);
    } else {
      fields[field] = number_text(static_cast<double>(value));
    }
  }
  void put(const std::string& field, const char* text) { fields[field] = text ? text : ""; }
  void put(const std::string& field, const std::string& text) { fields[field] = text; }
  void put(const std::string& field, const nvinfer1::Dims& shape) {
    fields[field] = shape.nbDims < 0 ? "None" : shape_text(shape_of(shape));
  }
  void put(const std::string& field, const nvinfer1::Permutation& axes) {
    fields[field] = earlier[field + "_order"] =
        shape_text(dims(std::begin(axes.order), std::end(axes.order)));
  }
  void put(const std::string& field, nvinfer1::ITensor* tensor) {
    fields[field] = tensor ? json(std::vector{numbers.tensors(tensor)}) : json("None");
  }
  void put(const std::string& field, const nvinfer1::Weights& values) {
    fields[field] = json::object{{"dtype", dtype_text(element_type(values.type))},
                                 {"count", values.values ? values.count : 0},
                                 {"address", reinterpret_cast<uintptr_t>(values.values)}};
  }

  // The kind of layer; for an activation or a pooling, its function.
  template <int Count = 32, class Enum>
  void put_type(Enum type) {
    const std::string name = enum_name<Count>(type);
    fields["layer_type"] = name.substr(name.find('.') + 1);
  }

  // What a layer and an attention both have.
  template <class Named>
  void put_common(const std::string& prefix, const Named& named) {
    put(prefix + "name", named.getName());
    put(prefix + "num_ranks", named.getNbRanks());
    if (const char* metadata = named.getMetadata(); metadata && *metadata) put(prefix + "metadata", metadata);
  }

  json finish() {
    if (!earlier.empty()) fields["earlier"] = earlier;
    return fields;
  }

  network_numbering& numbers;
  json::object fields;
  // What format 1 had under other names, for a comparison with an entry that has such a record.
  json::object earlier;
};

}  // namespace tensoracle::detail
