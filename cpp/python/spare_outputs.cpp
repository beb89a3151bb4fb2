#include "spare_outputs.hpp"

#include <algorithm>

#include "tensoracle/tensor.hpp"

namespace tensoracle::python {

bool spare_outputs::is_alike(call_setting setting, const std::vector<tensoracle_binding>& bindings,
                             size_t begin, size_t end) const {
  if (!setting.on_gpu || !setting_.on_gpu || setting.stream != setting_.stream ||
      setting.inference_mode != setting_.inference_mode) {
    return false;
  }
  for (size_t index = begin; index < end; ++index) {
    const tensoracle_binding &own = bindings_[index], &given = bindings[index];
    if (!std::equal(own.shape, own.shape + own.rank, given.shape, given.shape + given.rank)) return false;
  }
  return true;
}

bool spare_outputs::expects(call_setting setting, const std::vector<tensoracle_binding>& bindings) const {
  return has_arrays() && is_alike(setting, bindings, 0, inputs_);
}

bool spare_outputs::has_shapes_of(call_setting setting,
                                  const std::vector<tensoracle_binding>& bindings) const {
  return is_alike(setting, bindings, inputs_, bindings_.size());
}

size_t spare_outputs::bytes() const {
  size_t total = 0;
  for (size_t index = inputs_; index < bindings_.size(); ++index) {
    const tensoracle_binding& output = bindings_[index];
    total += detail::byte_count(output.dtype, detail::element_count(detail::shape_of(output)));
  }
  return total;
}

nb::dict spare_outputs::take(std::vector<tensoracle_binding>& bindings) {
  for (size_t index = inputs_; index < bindings_.size(); ++index) bindings[index] = bindings_[index];
  return nb::steal<nb::dict>(arrays_.release());
}

}  // namespace tensoracle::python
