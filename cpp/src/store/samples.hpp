// Inputs and expected outputs, stored with an entry and run before its first use on each kind of GPU.
//
//   header "samples" = [{"atol", "rtol", "tensors": {name: {"dtype", "shape"}}}...]
//   section "sample/<index>/<name>" = the tensor's bytes
//
// A reference is a sample whose outputs are the source model's own. It has a "rule" (see reference_rule.hpp).
// A large output of one has "step" and "nonfinite". A large input may have a "seed": its section is then a
// pool of values to draw from (see drawn_tensor.hpp).
#pragma once

#include <map>

#include "signature/signature.hpp"
#include "store/engine_file.hpp"

namespace tensoracle::core {

// One sample in memory.
struct Sample {
  // As tensoracle_request_add_sample and tensoracle_request_add_reference. Both copy the tensors.
  static Sample with_tolerances(const tensoracle_binding* tensors, size_t count, double atol, double rtol);
  static Sample reference(const tensoracle_binding* tensors, size_t count, Json rule);
  // The sample at `index` of an entry's file, with its inputs drawn.
  static Sample read(const EngineFile& file, size_t index);

  // Replaces each pool by the input that is drawn from it.
  void draw_inputs();
  // In host memory that the sample owns. A thinned output has its whole shape, and only the kept elements.
  tensoracle_binding tensor(const std::string& name) const;
  // The signature's inputs, in order.
  std::vector<tensoracle_binding> inputs(const tensoracle_signature& signature) const;
  std::vector<Shape> extents(const tensoracle_signature& signature) const;

  Json record;
  std::map<std::string, std::string> contents;  // by tensor
};

// Those of an entry that is being built.
class Samples {
 public:
  void add(Sample sample) { samples_.push_back(std::move(sample)); }
  size_t size() const { return samples_.size(); }
  // Throws unless each sample has every input, at least one output, and nothing else.
  void check_against(const std::vector<TensorSpec>& tensors, const std::vector<Profile>& profiles) const;

  // Empty if there are no samples.
  std::string digest() const;
  void add_to(Json& header, std::vector<Section>& sections) const;

 private:
  std::vector<Sample> samples_;
};

// As Samples::check_against, for the one at `index`.
void check_sample_fits(const Sample& sample, size_t index, const std::vector<TensorSpec>& tensors,
                       const std::vector<Profile>& profiles);

std::string sample_section(size_t index, const std::string& tensor);

}  // namespace tensoracle::core
