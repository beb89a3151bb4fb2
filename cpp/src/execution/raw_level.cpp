#include "execution/raw_level.hpp"

#include "execution/checked_context.hpp"

namespace tensoracle::core {

void RawLevel::clear_shapes() {
  current_ = nullptr;
  tensors_.clear();
  needs_shapes_ = true;
}

void RawLevel::set_shapes(const std::vector<tensoracle_binding>& inputs) {
  clear_shapes();
  const std::vector<Shape> extents = contexts_.signature->extents_of(inputs);
  const int profile = contexts_.signature->select_profile(extents);
  std::unique_ptr<Context>& context = by_profile_[profile];
  if (!context) context = contexts_.take(contexts_.policy.raw, profile);
  std::vector<tensoracle_binding> shaped = context->set_shapes(extents);
  check_raw_shapes(contexts_, extents, profile);
  tensors_ = std::move(shaped);
  current_ = context.get();
  needs_shapes_ = false;
}

void RawLevel::describe(const char* name, tensoracle_binding& tensor) const {
  const size_t index = contexts_.signature->index_of(name);
  const TensorSpec& declared = contexts_.signature->tensors[index];
  if (declared.ranged() && !current_) {
    throw Error(TENSORACLE_BAD_STATE,
                text("the shape of ", quote(name), " varies; call set_input_shapes first"), "no_shapes");
  }
  describe_binding(tensor, declared, current_ ? shape_of(tensors_[index]) : declared.shape);
}

void RawLevel::enqueue(const std::vector<tensoracle_binding>& bindings, CUstream stream) {
  if (needs_shapes_) {
    throw Error(TENSORACLE_BAD_STATE,
                "the input shapes are not set; set_input_shapes must succeed before enqueue", "no_shapes");
  }
  const Addresses addresses = contexts_.signature->addresses_of(bindings);
  if (!current_) {
    try {
      set_shapes({});
    } catch (...) {
      // The caller set nothing wrong, so the next enqueue may try again.
      needs_shapes_ = false;
      throw;
    }
  }
  current_->enqueue(addresses, stream);
}

cuda::Graph RawLevel::capture(const std::vector<tensoracle_binding>& bindings) {
  if (!current_)
    throw Error(TENSORACLE_BAD_STATE, "enqueue must run at these shapes before capture", "no_shapes");
  const cuda::Stream stream = cuda::make_stream();
  std::optional<Capture> made = current_->capture(contexts_.signature->addresses_of(bindings), stream.get());
  return made ? std::move(made->graph) : nullptr;
}

}  // namespace tensoracle::core
