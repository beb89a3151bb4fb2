// An execution's inputs and outputs: from a call's Python objects to the core's bindings, and back.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "call_arrays.hpp"

namespace tensoracle::python {

// Each `arrays` and `bindings` has one item for each tensor of the signature, in its order.
class call_tensors {
 public:
  // Results are like the first GPU array, else like the first array.
  struct example {
    nb::object array = nb::none();
    bool on_gpu = false;
  };

  enum class conversion { none, dtype, strides };

  // `signature` must outlive it. `hooks` are the execution's.
  call_tensors(const tensoracle_signature* signature, nb::object hooks);

  tensoracle_dtype dtype(const char* name) const;
  size_t input_count() const { return input_count_; }
  bool has_shape_tensors() const;

  // The arrays of the two mappings, at their tensors' places. `out` may be None.
  std::vector<nb::object> gather(nb::handle inputs, nb::handle out) const;
  // Likewise for a function's arguments. `positional` has the interned name of each position. Empty unless
  // they are the inputs and no more, each of exactly that `type`.
  std::vector<nb::object> gather_arguments(const nb::tuple& args, const nb::dict& kwargs,
                                           const nb::tuple& positional, nb::handle type) const;
  // Also makes arrays of the inputs that are scalars.
  example survey(call_arrays& call, std::vector<nb::object>& arrays) const;
  std::vector<tensoracle_binding> bind_inputs(call_arrays& call, std::vector<nb::object>& arrays,
                                              conversion convert) const;

  // With no memory. An input that `shapes` leaves out keeps its declared shape.
  std::vector<tensoracle_binding> bind_shapes(
      const std::map<std::string, std::vector<int64_t>>& shapes) const;

  bool must_allocate(const std::vector<nb::object>& arrays) const;
  // Makes those that were not given, in the shapes that `bindings` has. `with_lengths` makes the lengths too.
  nb::dict bind_outputs(call_arrays& call, const example& like, std::vector<nb::object>& arrays,
                        std::vector<tensoracle_binding>& bindings, bool with_lengths);

  // The true sizes of axes that depend on the data come to the memory that this returns.
  std::vector<int64_t> bind_lengths(std::vector<tensoracle_binding>& bindings) const;
  // Likewise, for lengths that were bound on the GPU. It waits for the call on `stream`, if there are any.
  std::vector<int64_t> fetch_lengths(std::vector<tensoracle_binding>& bindings, int device,
                                     void* stream) const;
  // The results at their true lengths, without the lengths themselves.
  nb::dict trimmed(const nb::dict& results, const std::vector<tensoracle_binding>& bindings) const;

 private:
  bool is_length(size_t index) const;
  size_t index_of(nb::handle name, bool input) const;
  void place(nb::handle mapping, bool inputs, std::vector<nb::object>& arrays) const;
  nb::object allocator_for(const example& like, size_t index);

  const tensoracle_signature* signature_;
  const nb::object hooks_;
  const size_t input_count_;
  std::vector<tensor_slot> slots_;
  std::vector<size_t> lengths_;  // the outputs that are lengths
  std::vector<tensoracle_binding> declared_;
  nb::object allocator_type_;
  bool allocators_on_gpu_ = false;
  std::vector<nb::object> allocators_;
};

}  // namespace tensoracle::python
