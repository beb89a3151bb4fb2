// Inputs and expected outputs, stored with an entry and run before its first use on each kind of GPU.
//
//   header "samples" = [{"atol", "rtol", "tensors": {name: {"dtype", "shape"}}}...]
//   section "sample/<index>/<name>" = the tensor's bytes
//
// A reference is a sample whose outputs are the source model's own. It has a "rule" (see reference_rule.hpp),
// and a large output of one has "step" and "nonfinite".
#pragma once

#include <map>

#include "signature/signature.hpp"
#include "store/engine_file.hpp"

namespace tensoracle::core {

class Samples {
 public:
  void add(const tensoracle_binding* tensors, size_t count, double atol, double rtol);
  void add_reference(const tensoracle_binding* tensors, size_t count, const Json& rule);
  // Throws unless each sample has every input, at least one output, and nothing else.
  void check_against(const std::vector<TensorSpec>& tensors, const std::vector<Profile>& profiles) const;

  // Empty if there are no samples.
  std::string digest() const;
  void add_to(Json& header, std::vector<Section>& sections) const;

 private:
  void append(Json record, const tensoracle_binding* tensors, size_t count);

  Json records_ = Json::array();
  std::map<std::string, std::string> contents_;
};

std::string sample_section(size_t index, const std::string& tensor);
// The shape of what the section holds, for a tensor's fields in the header.
Shape stored_shape(const Json& fields);

}  // namespace tensoracle::core
