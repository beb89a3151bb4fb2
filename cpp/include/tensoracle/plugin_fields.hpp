// A plugin's attributes, owning their bytes.
#pragma once

#include <NvInferRuntime.h>

#include <algorithm>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "tensoracle/base.hpp"

namespace tensoracle {

struct field_declaration {
  const char* name;
  nvinfer1::PluginFieldType type;
  bool required = true;
};

class plugin_fields {
 public:
  // Copies the given fields. Refuses one that is undeclared, repeated or of another type, and a missing one.
  plugin_fields(const std::vector<field_declaration>& declared,
                const nvinfer1::PluginFieldCollection* given) {
    const int32_t count = given && given->fields ? given->nbFields : 0;
    for (int32_t index = 0; index < count; ++index) add(declared, given->fields[index]);
    for (const field_declaration& field : declared) {
      if (field.required) at(field.name);
    }
    // In one order, so that equal fields serialise to equal bytes.
    std::sort(fields_.begin(), fields_.end(), [](const owned& a, const owned& b) { return a.name < b.name; });
    for (const owned& field : fields_)
      views_.emplace_back(field.name.c_str(), field.bytes.data(), field.type, field.length);
    collection_ = {static_cast<int32_t>(views_.size()), views_.data()};
  }
  plugin_fields(const plugin_fields&) = delete;
  plugin_fields& operator=(const plugin_fields&) = delete;

  bool has(std::string_view name) const { return find(name) != nullptr; }
  // The number of elements.
  int32_t length(std::string_view name) const { return at(name).length; }
  std::string_view bytes(std::string_view name) const {
    return {at(name).bytes.data(), at(name).bytes.size()};
  }
  // A kCHAR field, up to its first NUL if it has one.
  std::string_view text(std::string_view name) const { return bytes(name).substr(0, bytes(name).find('\0')); }

  template <class T>
  std::vector<T> values(std::string_view name) const {
    static_assert(std::is_trivially_copyable_v<T>);
    using type = nvinfer1::PluginFieldType;
    const owned& field = at(name);
    const bool real = field.type == type::kFLOAT32 || field.type == type::kFLOAT64;
    const bool fits = field.type == type::kUNKNOWN
                          ? field.bytes.size() % sizeof(T) == 0
                          : bits_of(field.type) == 8 * sizeof(T) && real == std::is_floating_point_v<T>;
    if (!fits) refuse(name, "is read as a type other than its declared one");
    std::vector<T> copy(field.bytes.size() / sizeof(T));
    if (!copy.empty()) std::memcpy(copy.data(), field.bytes.data(), field.bytes.size());
    return copy;
  }

  template <class T>
  T value(std::string_view name) const {
    const std::vector<T> all = values<T>(name);
    if (all.size() != 1) refuse(name, "has " + std::to_string(all.size()) + " values; expected one");
    return all[0];
  }
  template <class T>
  T value(std::string_view name, T otherwise) const {
    return has(name) ? value<T>(name) : otherwise;
  }

  // The number of bytes behind a field.
  static size_t size_of(const nvinfer1::PluginField& field) {
    return (static_cast<size_t>(std::max(field.length, 0)) * bits_of(field.type) + 7) / 8;
  }

  // Valid as long as this object.
  const nvinfer1::PluginFieldCollection& collection() const { return collection_; }

  // Equal for equal fields, and for no others.
  std::string canonical_bytes() const {
    std::string all;
    for (const owned& field : fields_) {
      all += field.name + '\0' + std::to_string(static_cast<int>(field.type)) + ' ' +
             std::to_string(field.length) + ' ';
      all.append(field.bytes.begin(), field.bytes.end());
    }
    return all;
  }

 private:
  struct owned {
    std::string name;
    nvinfer1::PluginFieldType type;
    int32_t length;
    std::vector<char> bytes;
  };

  static size_t bits_of(nvinfer1::PluginFieldType type) {
    using t = nvinfer1::PluginFieldType;
    if (type == t::kDIMS) return 8 * sizeof(nvinfer1::Dims);
    if (type == t::kFLOAT64 || type == t::kINT64) return 64;
    if (type == t::kFLOAT32 || type == t::kINT32) return 32;
    if (type == t::kFLOAT16 || type == t::kBF16 || type == t::kINT16) return 16;
    return type == t::kINT4 || type == t::kFP4 ? 4 : 8;
  }

  static std::string name_of(nvinfer1::PluginFieldType type) {
    const char* names[] = {"FLOAT16", "FLOAT32", "FLOAT64", "INT8",  "INT16", "INT32", "CHAR",
                           "DIMS",    "UNKNOWN", "BF16",    "INT64", "FP8",   "INT4",  "FP4"};
    const auto index = static_cast<size_t>(type);
    return index < std::size(names) ? names[index] : std::to_string(index);
  }

  [[noreturn]] static void refuse(std::string_view name, const std::string& why) {
    throw error(TENSORACLE_INVALID_ARGUMENT, "the field '" + std::string(name) + "' " + why);
  }

  void add(const std::vector<field_declaration>& declared, const nvinfer1::PluginField& field) {
    const std::string name = field.name ? field.name : "";
    const field_declaration* expected = nullptr;
    std::string known;
    for (const field_declaration& candidate : declared) {
      if (name == candidate.name) expected = &candidate;
      known += (known.empty() ? "" : ", ") + std::string(candidate.name);
    }
    if (!expected) refuse(name, "is unknown; the fields are: " + (known.empty() ? "none" : known));
    if (has(name)) refuse(name, "is given twice");
    if (field.type != expected->type) {
      refuse(name, "has the type " + name_of(field.type) + "; expected " + name_of(expected->type));
    }
    if (field.length < 0 || (field.length > 0 && !field.data)) refuse(name, "has no data");
    const char* data = static_cast<const char*>(field.data);
    fields_.push_back({name, field.type, field.length, std::vector<char>(data, data + size_of(field))});
  }

  const owned* find(std::string_view name) const {
    for (const owned& field : fields_) {
      if (field.name == name) return &field;
    }
    return nullptr;
  }
  const owned& at(std::string_view name) const {
    const owned* field = find(name);
    if (!field) refuse(name, "is missing");
    return *field;
  }

  std::vector<owned> fields_;
  std::vector<nvinfer1::PluginField> views_;
  nvinfer1::PluginFieldCollection collection_;
};

}  // namespace tensoracle
