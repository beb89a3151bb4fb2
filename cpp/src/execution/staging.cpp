#include "execution/staging.hpp"

#include <algorithm>
#include <cstring>

#include "cuda/blocks.hpp"
#include "platform/threads.hpp"

namespace tensoracle::core {
namespace {

// One core cannot fill the memory bus, and a large batch of images would spend more time here than on the
// GPU.
void copy_on_host(void* destination, const void* source, size_t size) {
  constexpr size_t kPiece = 1 << 20, kThreads = 4;
  if (size < 3 * kPiece) return void(std::memcpy(destination, source, size));
  parallel_for((size + kPiece - 1) / kPiece, std::min<unsigned>(kThreads, available_cores()),
               [&](size_t piece) {
                 const size_t offset = piece * kPiece;
                 std::memcpy(static_cast<char*>(destination) + offset,
                             static_cast<const char*>(source) + offset, std::min(kPiece, size - offset));
               });
}

}  // namespace

void Staging::place(const Layout& layout, const tensoracle_binding* bindings, bool all_staged) {
  layout_ = given_ = &layout;
  bindings_ = bindings;
  uses_host_ = false;
  for (size_t index = 0; index < addresses_.size(); ++index) {
    if (signature_.tensors[index].shape_tensor) continue;
    if (signature_.tensors[index].state) {
      uses_host_ = uses_host_ || (bindings[index].data && bindings[index].on_host);
      continue;
    }
    const tensoracle_binding& home = bindings[signature_.homes[index]];
    const bool staged = all_staged || home.on_host || layout.sizes[index] == 0 ||
                        cuda::address(home.data) % kTensorAlignment != 0;
    addresses_[index] = staged ? device_.reserve(layout.staging_size) + layout.offsets[index] : home.data;
    uses_host_ = uses_host_ || bindings[index].on_host;
  }
}

void Staging::pad(const Layout& cut, const Padding& padding) {
  given_ = &cut;
  padding_ = &padding;
}

// Between the first two, each tensor moves by a distance of its own, which tells the tensors apart and
// changes every alignment above the required one.
std::vector<Addresses> Staging::trial_placements() {
  char* const base = device_.reserve(layout_->staging_size + 2 * addresses_.size() * kTensorAlignment);
  // The buffer may have been replaced by a larger one.
  place(*layout_, bindings_, false);
  std::vector<Addresses> placements(3, addresses_);
  for (size_t index = 0; index < addresses_.size(); ++index) {
    placements[0][index] = base + layout_->offsets[index];
    placements[1][index] =
        base + layout_->offsets[index] + (2 * signature_.homes[index] + 1) * kTensorAlignment;
  }
  return placements;
}

std::vector<size_t> Staging::movable_sizes() const {
  std::vector<size_t> sizes = layout_->sizes;
  for (size_t index = 0; index < sizes.size(); ++index) {
    if (signature_.homes[index] != index) sizes[index] = 0;
  }
  return sizes;
}

void Staging::clear(CUstream stream) {
  pinned_.reserve(layout_->staging_size);
  TENSORACLE_CUDA(cuMemsetD8Async, cuda::address(device_.reserve(layout_->staging_size)), 0,
                  layout_->staging_size, stream);
}

void Staging::copy_in(CUstream stream) {
  if (uses_host_) {
    pinned_.reserve(layout_->staging_size);
    exchange_with_host(true);
  }
  copy(true, stream);
}

void Staging::exchange_with_host(bool inputs) {
  for (size_t index = 0; index < addresses_.size(); ++index) {
    const size_t size = given_->sizes[index];
    const TensorSpec& tensor = signature_.tensors[index];
    if (!bindings_[index].on_host || tensor.input != inputs || tensor.state || size == 0) continue;
    void *pinned = pinned_.data() + layout_->offsets[index], *own = bindings_[index].data;
    copy_on_host(inputs ? pinned : own, inputs ? own : pinned, size);
  }
}

void Staging::copy_padded(size_t index, void* outside, CUstream stream) {
  const TensorSpec& tensor = signature_.tensors[index];
  const size_t element = static_cast<size_t>(tensoracle_dtype_bits(tensor.dtype)) / 8;
  if (tensor.input)
    cuda::fill(addresses_[index], layout_->sizes[index], element, padding_->value(index), stream);
  cuda::copy_corner(tensor.input ? cuda::Toward::corner : cuda::Toward::dense, outside,
                    shape_of(given_->tensors[index]), addresses_[index], shape_of(layout_->tensors[index]),
                    element, stream);
}

// Neighbouring host tensors travel in one copy, since both buffers hold them at the same offsets.
void Staging::copy(bool inputs, CUstream stream) {
  const std::vector<size_t>&sizes = layout_->sizes, &offsets = layout_->offsets;
  const auto in_line = [&](size_t index) {
    return bindings_[index].on_host && signature_.homes[index] == index && !signature_.tensors[index].state &&
           given_->sizes[index] == sizes[index];
  };
  const size_t end = inputs ? signature_.input_count : addresses_.size();
  for (size_t index = inputs ? 0 : signature_.input_count; index < end; ++index) {
    if (addresses_[index] == bindings_[index].data || sizes[index] == 0 || signature_.tensors[index].state)
      continue;
    const size_t first = index;
    void* const staged = addresses_[first];
    void* const outside = bindings_[first].on_host ? pinned_.data() + offsets[first] : bindings_[first].data;
    if (given_->sizes[index] != sizes[index]) {
      copy_padded(index, outside, stream);
      continue;
    }
    while (in_line(first) && index + 1 < end && in_line(index + 1)) ++index;
    TENSORACLE_CUDA(cuMemcpyAsync, cuda::address(inputs ? staged : outside),
                    cuda::address(inputs ? outside : staged), offsets[index] - offsets[first] + sizes[index],
                    stream);
  }
}

}  // namespace tensoracle::core
