#include "compare/operand.hpp"

#include <algorithm>
#include <cstring>

#include "abi/error.hpp"
#include "cuda/device.hpp"

namespace tensoracle::core::compare {
namespace {

// Elements fetched from a GPU at a time.
constexpr int64_t kWindow = 128 * kBlock;

void copy_from_gpu(int device, char* destination, const char* source, int64_t size) {
  const cuda::ContextScope scope(cuda::primary_context(cuda::resolve_device(device)));
  TENSORACLE_CUDA(cuMemcpyDtoH, destination, reinterpret_cast<CUdeviceptr>(source),
                  static_cast<size_t>(size));
}

template <size_t Size>
void swap_bytes(const char* source, size_t count, char* destination) {
  for (size_t at = 0; at < count * Size; at += Size) {
    char element[Size];
    std::memcpy(element, source + at, Size);
    std::reverse_copy(element, element + Size, destination + at);
  }
}

}  // namespace

Operand::Operand(const tensoracle_compare_operand& given, const std::vector<int64_t>& shape)
    : given_(given), element_size_(tensoracle_dtype_bits(given.dtype) / 8) {
  constexpr int64_t kMaxReach = INT64_MAX / 4;
  int64_t lowest = 0, highest = 0;
  for (size_t axis = shape.size(); axis-- > 0;) {
    const int64_t length = shape[axis];
    const int64_t stride = given.strides ? given.strides[axis] : count_ * element_size_;
    count_ *= length;
    if (length == 1) continue;
    int64_t reach = 0;
    int64_t& bound = stride < 0 ? lowest : highest;
    if (__builtin_mul_overflow(stride, length - 1, &reach) || __builtin_add_overflow(bound, reach, &bound) ||
        bound > kMaxReach || bound < -kMaxReach) {
      fail(TENSORACLE_INVALID_ARGUMENT, "a stride of ", stride, " bytes on axis ", axis,
           " is beyond any memory");
    }
    if (!axes_.empty() && stride == axes_.back().stride * axes_.back().length) {
      axes_.back().length *= length;
    } else {
      axes_.push_back({length, stride});
    }
  }
  dense_ = axes_.empty() || (axes_.size() == 1 && axes_[0].stride == element_size_);
  if (given.on_gpu && !dense_) {
    // A driver call for each run of elements would cost far more than fetching all that the view spans.
    const int64_t span = highest - lowest + element_size_;
    host_copy_.reset(new char[static_cast<size_t>(span)]);
    copy_from_gpu(given.device, host_copy_.get(), static_cast<const char*>(given.data) + lowest, span);
    given_.data = host_copy_.get() - lowest;
    given_.on_gpu = 0;
  }
}

const char* BlockReader::read(int64_t first, size_t count) {
  const int64_t size = operand_.element_size_;
  const char* elements = block_;
  if (operand_.given_.on_gpu) {
    elements = read_from_gpu(first, count);
  } else if (operand_.dense_) {
    elements = static_cast<const char*>(operand_.given_.data) + first * size;
  } else {
    if (size == 1) gather<uint8_t>(first, count);
    if (size == 2) gather<uint16_t>(first, count);
    if (size == 4) gather<uint32_t>(first, count);
    if (size == 8) gather<uint64_t>(first, count);
  }
  if (!operand_.given_.byte_swapped || size == 1) return elements;
  (size == 2 ? swap_bytes<2> : size == 4 ? swap_bytes<4> : swap_bytes<8>)(elements, count, block_);
  return block_;
}

const char* BlockReader::read_from_gpu(int64_t first, size_t count) {
  const int64_t size = operand_.element_size_;
  if (first < window_begin_ || first + static_cast<int64_t>(count) > window_end_) {
    if (!window_) window_.reset(new char[static_cast<size_t>(std::min(kWindow, operand_.count_) * size)]);
    window_begin_ = first;
    window_end_ = std::min(first + kWindow, operand_.count_);
    copy_from_gpu(operand_.given_.device, window_.get(),
                  static_cast<const char*>(operand_.given_.data) + first * size,
                  (window_end_ - first) * size);
  }
  return window_.get() + (first - window_begin_) * size;
}

template <class Word>
void BlockReader::gather(int64_t first, size_t count) {
  const std::vector<Operand::Axis>& axes = operand_.axes_;
  // Every axis is at least 2 long, so a count that fits int64_t has fewer than 64 of them.
  int64_t position[64];
  int64_t offset = 0;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    position[axis] = first % axes[axis].length;
    first /= axes[axis].length;
    offset += position[axis] * axes[axis].stride;
  }
  const char* const data = static_cast<const char*>(operand_.given_.data);
  const int64_t stride = axes[0].stride;
  for (char* out = block_;;) {
    const size_t run = std::min(count, static_cast<size_t>(axes[0].length - position[0]));
    if (stride == sizeof(Word)) {
      std::memcpy(out, data + offset, run * sizeof(Word));
    } else {
      for (size_t i = 0; i < run; ++i) {
        std::memcpy(out + i * sizeof(Word), data + offset + static_cast<int64_t>(i) * stride, sizeof(Word));
      }
    }
    out += run * sizeof(Word);
    if ((count -= run) == 0) return;
    // The row is finished: carry into the outer axes.
    size_t axis = 0;
    do {
      offset -= position[axis] * axes[axis].stride;
      position[axis++] = 0;
    } while (position[axis] + 1 == axes[axis].length);
    ++position[axis];
    offset += axes[axis].stride;
  }
}

}  // namespace tensoracle::core::compare
