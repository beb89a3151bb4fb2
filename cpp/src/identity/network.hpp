// A network as a backend describes it (c/store.h), and the record that is made of it:
//
//   record = {"format": 2, "tensors": [input or output...], "fp32_products",
//             "layers": [fields...], "details": [fields of a tensor...], "network": [fields]}
//   fields = {"name": text, field: text...}
//
// A description without "format" is one of format 1, which leaves things out. It is its own record.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "abi/json.hpp"
#include "weights/weights.hpp"

namespace tensoracle::core {

inline constexpr int kNetworkFormat = 2;
inline bool is_complete(const Json& record) { return record.value("format", 1) == kNetworkFormat; }

// A layer's transposes come as eight axes, and those past the tensor's rank may be uninitialised memory. This
// cuts each down to the axes that it moves.
void trim_transposes(Json& fields);

// Memory of the backend's that a layer takes as weights.
struct Constant {
  explicit Constant(const Json& description);

  // Format 1 could read back no other.
  bool has_numpy_type() const;

  tensoracle_dtype dtype;
  uint64_t count;
  std::string_view bytes;
};

class Network {
 public:
  // What stands for a constant's values in a record.
  enum class Values {
    digest,  // their digest
    place,   // the same, except for a view of the weights, which is known by where it is and is not read
    none,    // nothing, if they are weights that another checkpoint could replace
  };

  // `weights` and the constants' memory must stay as they are while records are made.
  Network(Json description, const tensoracle_weights& weights);

  const Json& description() const { return description_; }
  Json record(Values values) const;
  // Remembered, so that each constant is read once.
  const std::string& digest_of(const Constant& constant) const;

  // Every constant that has values: [{"layer", "field", "digest", "memory"}...]. Those that are one piece of
  // memory, and so one weight to TensorRT, have the same number in "memory".
  Json constants() const;

  bool has_ambiguous_names() const { return ambiguous_; }
  // Throws, asking for a version, unless a record says all that there is to the network.
  void require_complete() const;

 private:
  void label_tensors();
  void hash_constants(Values values) const;
  bool is_read(const Constant& constant, Values values) const;
  Json fields_of(const Json& described, Values values) const;

  const Json description_;
  const tensoracle_weights& weights_;
  std::vector<std::string> labels_;  // for each tensor, its name, made unique
  bool ambiguous_ = false;
  mutable std::map<std::pair<const char*, size_t>, std::string> digests_;
};

}  // namespace tensoracle::core
