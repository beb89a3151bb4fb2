// A C caller's structs, which may be older or newer than this library's. They are never used in place: they
// are copied in and out by their own struct_size, and a field that the caller lacks reads as zero.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <vector>

#include "abi/error.hpp"
#include "tensoracle/c/bundle.h"
#include "tensoracle/c/compare.h"
#include "tensoracle/c/engine.h"
#include "tensoracle/c/plugin.h"
#include "tensoracle/c/reference.h"
#include "tensoracle/c/store.h"

namespace tensoracle::core {

// A struct's size when it was first released. A later field must start at or after it, never in the padding
// before it, and zero must mean what older callers got.
template <class Struct>
inline constexpr size_t kFirstSize = Struct::is_not_listed_below;

// clang-format off
template <> inline constexpr size_t kFirstSize<tensoracle_backend> = 96;
template <> inline constexpr size_t kFirstSize<tensoracle_binding> = 104;
template <> inline constexpr size_t kFirstSize<tensoracle_compare_operand> = 40;
template <> inline constexpr size_t kFirstSize<tensoracle_compare_options> = 40;
template <> inline constexpr size_t kFirstSize<tensoracle_comparison> = 192;
template <> inline constexpr size_t kFirstSize<tensoracle_execution_options> = 48;
template <> inline constexpr size_t kFirstSize<tensoracle_launch> = 48;
template <> inline constexpr size_t kFirstSize<tensoracle_plugin_registry> = 48;
template <> inline constexpr size_t kFirstSize<tensoracle_request_callbacks> = 40;
template <> inline constexpr size_t kFirstSize<tensoracle_source> = 40;
template <> inline constexpr size_t kFirstSize<tensoracle_timing_callbacks> = 40;
template <> inline constexpr size_t kFirstSize<tensoracle_weight> = 48;
// clang-format on

template <class Struct>
size_t size_of(const Struct* given, const char* name) {
  static_assert(kFirstSize<Struct> <= sizeof(Struct));
  size_t size = 0;
  std::memcpy(&size, required(given, name), sizeof size);
  if (size < kFirstSize<Struct>)
    fail(TENSORACLE_INVALID_ARGUMENT, name, "->struct_size is ", size, "; set it to ", sizeof(Struct));
  return size;
}

template <class Struct>
Struct read_struct(const Struct* given, const char* name) {
  Struct own{};
  std::memcpy(&own, given, std::min(size_of(given, name), sizeof own));
  own.struct_size = sizeof own;
  return own;
}

// Fills in the fields that both sides have.
template <class Struct>
void write_struct(Struct* given, const char* name, Struct value) {
  value.struct_size = size_of(given, name);
  std::memcpy(given, &value, std::min(value.struct_size, sizeof value));
}

// The elements of an array are as far apart as the first one's struct_size says.
template <class Struct>
Struct* element(Struct* first, size_t index, const char* name) {
  return reinterpret_cast<Struct*>(reinterpret_cast<uintptr_t>(first) + index * size_of(first, name));
}

template <class Struct>
void read_structs(const Struct* first, size_t count, const char* name, std::vector<Struct>& own) {
  own.clear();
  for (size_t index = 0; index < count; ++index)
    own.push_back(read_struct(element(first, index, name), name));
}

template <class Struct>
std::vector<Struct> read_structs(const Struct* first, size_t count, const char* name) {
  std::vector<Struct> own;
  read_structs(first, count, name, own);
  return own;
}

}  // namespace tensoracle::core
