// The outputs of a compiled module's next call. Torch takes microseconds to allocate each, so once a kind
// of call repeats, they are made and bound while the GPU works on the call before.
#pragma once

#include <vector>

#include "binding.hpp"
#include "tensoracle/c/execution.h"

namespace tensoracle::python {

// What decides whether one call's outputs can serve another, beside their shapes.
struct call_setting {
  bool on_gpu = false;
  void* stream = nullptr;
  bool inference_mode = false;  // it marks a tensor for good
};

class spare_outputs {
 public:
  // Larger outputs come from calls so long that an allocation does not show.
  static constexpr size_t kMaxBytes = 4 << 20;

  // It knows of no call.
  spare_outputs() = default;
  // For a call that has been launched, with no arrays yet. `bindings` starts with `inputs` inputs.
  spare_outputs(call_setting setting, std::vector<tensoracle_binding> bindings, size_t inputs)
      : setting_(setting), bindings_(std::move(bindings)), inputs_(inputs) {}

  // Whether it has arrays, and they were made for inputs of these shapes.
  bool expects(call_setting setting, const std::vector<tensoracle_binding>& bindings) const;
  // Whether its call had outputs of these shapes.
  bool has_shapes_of(call_setting setting, const std::vector<tensoracle_binding>& bindings) const;
  bool has_arrays() const { return arrays_.is_valid(); }

  // `bind` makes the outputs in the bindings that it is given, and returns them by name. Nothing is made if
  // they are large, or if the GPU has no room for them.
  template <class Bind>
  void allocate(Bind&& bind) {
    if (bytes() > kMaxBytes) return;
    try {
      arrays_ = bind(bindings_);
    } catch (const nb::python_error& failure) {
      if (!failure.matches(PyExc_RuntimeError)) throw;
    }
  }

  // Puts the arrays in `bindings`, and gives them up.
  nb::dict take(std::vector<tensoracle_binding>& bindings);

 private:
  bool is_alike(call_setting setting, const std::vector<tensoracle_binding>& bindings, size_t begin,
                size_t end) const;
  size_t bytes() const;

  call_setting setting_;
  std::vector<tensoracle_binding> bindings_;
  size_t inputs_ = 0;
  nb::object arrays_;
};

}  // namespace tensoracle::python
