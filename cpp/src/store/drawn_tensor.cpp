#include "store/drawn_tensor.hpp"

#include <algorithm>
#include <cstring>

#include "abi/error.hpp"
#include "platform/threads.hpp"
#include "tensoracle/c/reference.h"

namespace tensoracle::core {
namespace {

constexpr size_t kElementsOfATask = size_t{1} << 20;

uint64_t split_mix(uint64_t seed, uint64_t index) {
  uint64_t bits = seed + (index + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

// With the element's size known, each copy is one instruction.
template <size_t Size>
void draw_elements(std::string_view pool, uint64_t seed, char* tensor, size_t first, size_t end) {
  const uint64_t choices = pool.size() / Size;
  for (size_t index = first; index < end; ++index) {
    const uint64_t choice = (split_mix(seed, index) >> 32) * choices >> 32;
    std::memcpy(tensor + index * Size, pool.data() + choice * Size, Size);
  }
}

void draw_into(std::string_view pool, tensoracle_dtype dtype, uint64_t seed, char* tensor, size_t bytes) {
  const uint64_t bits = bit_count({}, dtype).value_or(0), size = bits / 8;
  const auto draw = bits == 8    ? draw_elements<1>
                    : bits == 16 ? draw_elements<2>
                    : bits == 32 ? draw_elements<4>
                    : bits == 64 ? draw_elements<8>
                                 : nullptr;
  if (!draw || pool.empty() || pool.size() % size || pool.size() >> 32 || bytes % size)
    fail(TENSORACLE_INVALID_ARGUMENT,
         "a pool must hold whole elements of 1, 2, 4 or 8 bytes, and at least one");
  const size_t count = bytes / size;
  parallel_for((count + kElementsOfATask - 1) / kElementsOfATask, 0, [&](size_t task) {
    const size_t first = task * kElementsOfATask;
    draw(pool, seed, tensor, first, std::min(first + kElementsOfATask, count));
  });
}

}  // namespace

std::string drawn_tensor(std::string_view pool, tensoracle_dtype dtype, const Shape& shape, uint64_t seed) {
  const std::optional<uint64_t> bits = bit_count(shape, dtype);
  if (!bits) fail(TENSORACLE_INVALID_ARGUMENT, "no tensor has the shape ", format_shape(shape));
  std::string tensor(*bits / 8, '\0');
  draw_into(pool, dtype, seed, tensor.data(), tensor.size());
  return tensor;
}

}  // namespace tensoracle::core

tensoracle_status tensoracle_draw_tensor(const void* pool, size_t pool_size, tensoracle_dtype dtype,
                                         uint64_t seed, void* tensor, size_t size, tensoracle_error** error) {
  using namespace tensoracle::core;
  return guard(error, [&] {
    draw_into({static_cast<const char*>(required(pool, "pool")), pool_size}, dtype, seed,
              static_cast<char*>(required(tensor, "tensor")), size);
  });
}
