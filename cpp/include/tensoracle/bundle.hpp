// Cubin bundles and their kernels. See c/bundle.h for the rules.
//
//   auto scale = tensoracle::load_bundle("bundle")["scale"];
//   scale.launch({{blocks}, {256}, stream}, device_floats, 2.0f, count);
#pragma once

#include <exception>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string_view>
#include <type_traits>

#include "tensoracle/base.hpp"
#include "tensoracle/c/bundle.h"

namespace tensoracle {

// A pointer or a number. A pointer to an arithmetic type is checked against the declared element type.
struct kernel_argument : tensoracle_argument {
  kernel_argument(const void* address, tensoracle_dtype elements)
      : tensoracle_argument{TENSORACLE_ARGUMENT_ADDRESS, elements, {reinterpret_cast<uintptr_t>(address)}} {}
  kernel_argument(std::nullptr_t) : kernel_argument(nullptr, TENSORACLE_DTYPE_UNKNOWN) {}
  template <class T>
  kernel_argument(const T* address) : kernel_argument(address, dtype_of<T>()) {}

  template <class T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0>
  kernel_argument(T number) : tensoracle_argument{} {
    if constexpr (std::is_floating_point_v<T>) {
      kind = TENSORACLE_ARGUMENT_REAL;
      value.real = static_cast<double>(number);
    } else if constexpr (std::is_signed_v<T>) {
      kind = TENSORACLE_ARGUMENT_SIGNED;
      value.integer = number;
    } else {
      kind = std::is_same_v<T, bool> ? TENSORACLE_ARGUMENT_BOOL : TENSORACLE_ARGUMENT_UNSIGNED;
      value.natural = number;
    }
  }

 private:
  // Bytes and 16-bit integers often stand in for other types, so they are not checked.
  template <class T>
  static constexpr tensoracle_dtype dtype_of() {
    return std::is_same_v<T, float>      ? TENSORACLE_FLOAT32
           : std::is_same_v<T, double>   ? TENSORACLE_FLOAT64
           : std::is_same_v<T, int32_t>  ? TENSORACLE_INT32
           : std::is_same_v<T, uint32_t> ? TENSORACLE_UINT32
           : std::is_same_v<T, int64_t>  ? TENSORACLE_INT64
           : std::is_same_v<T, uint64_t> ? TENSORACLE_UINT64
                                         : TENSORACLE_DTYPE_UNKNOWN;
  }
};

struct extent {
  // Takes any integers, so that a size too large for CUDA is refused instead of wrapping around.
  template <class X, class Y = int, class Z = int, std::enable_if_t<std::is_integral_v<X>, int> = 0>
  extent(X first, Y second = 1, Z third = 1) : x(narrow(first)), y(narrow(second)), z(narrow(third)) {}

  uint32_t x, y, z;

 private:
  template <class T>
  static uint32_t narrow(T size) {
    if (static_cast<uint64_t>(size) > UINT32_MAX) {
      throw error(TENSORACLE_INVALID_ARGUMENT,
                  "a grid or a block cannot have the size " + std::to_string(size));
    }
    return static_cast<uint32_t>(size);
  }
};

struct launch_options {
  extent grid, block;
  void* stream = nullptr;
  uint32_t shared_memory = 0;
  int device = -1;
};

// Copies share the loaded code, which stays loaded until the last of them and the bundle are gone.
class kernel {
 public:
  explicit kernel(tensoracle_kernel* adopted) : handle_(adopted, tensoracle_kernel_destroy) {}

  template <class... Arguments>
  void launch(const launch_options& options, const Arguments&... arguments) const {
    const std::initializer_list<tensoracle_argument> values{kernel_argument(arguments)...};
    launch_packed(options, values.begin(), values.size());
  }

  void launch_packed(const launch_options& options, const tensoracle_argument* arguments,
                     size_t count) const {
    const tensoracle_launch how{sizeof how,
                                {options.grid.x, options.grid.y, options.grid.z},
                                {options.block.x, options.block.y, options.block.z},
                                options.shared_memory,
                                options.device,
                                options.stream};
    detail::call(tensoracle_kernel_launch, get(), &how, arguments, count);
  }

  // The cubin that these arguments would run on a GPU of that compute capability; 0 is the current GPU.
  template <class... Arguments>
  document select(int compute_capability, const Arguments&... arguments) const {
    const std::initializer_list<tensoracle_argument> values{kernel_argument(arguments)...};
    return document::from(tensoracle_kernel_select, get(), values.begin(), values.size(), compute_capability,
                          -1);
  }

  void load(int device = -1) const { detail::call(tensoracle_kernel_load, get(), device); }
  document describe() const { return document::from(tensoracle_kernel_describe, get()); }

  document attributes(const std::string& variant = {}, int device = -1) const {
    return document::from(tensoracle_kernel_attributes, get(), variant.c_str(), device);
  }
  uint32_t active_blocks(uint32_t threads, uint32_t shared_memory = 0, const std::string& variant = {},
                         int device = -1) const {
    return detail::result_of<uint32_t>(tensoracle_kernel_active_blocks, get(), variant.c_str(), device,
                                       threads, shared_memory);
  }
  uint32_t available_shared_memory(uint32_t threads, uint32_t blocks = 1, const std::string& variant = {},
                                   int device = -1) const {
    return detail::result_of<uint32_t>(tensoracle_kernel_available_shared_memory, get(), variant.c_str(),
                                       device, threads, blocks);
  }

  tensoracle_kernel* get() const { return handle_.get(); }

 private:
  std::shared_ptr<tensoracle_kernel> handle_;
};

class bundle {
 public:
  // Gives a file's bytes, valid until its next call, or nothing if there is no such file.
  using reader = std::function<std::optional<std::string_view>(const char* name, uint64_t limit)>;

  explicit bundle(tensoracle_bundle* adopted) : handle_(adopted, tensoracle_bundle_destroy) {}

  // Verifies a bundle that is not a folder. An exception from `read` reaches the caller.
  bundle(const reader& read, const std::string& label) : bundle(read_with(read, label)) {}

  std::string digest() const { return tensoracle_bundle_digest(get()); }
  document manifest() const { return document::from(tensoracle_bundle_manifest, get()); }
  void check_plugin(const std::string& path) const {
    detail::call(tensoracle_bundle_check_plugin, get(), path.c_str());
  }

  kernel operator[](const std::string& name) const {
    return kernel(detail::result_of<tensoracle_kernel*>(tensoracle_bundle_kernel, get(), name.c_str()));
  }

  tensoracle_bundle* get() const { return handle_.get(); }

 private:
  static tensoracle_bundle* read_with(const reader& read, const std::string& label) {
    struct state {
      const reader& read;
      std::exception_ptr failure;
    } reading{read, nullptr};
    const tensoracle_bundle_reader supply = [](void* context, const char* name, uint64_t limit,
                                               const void** data, size_t* size) -> int32_t {
      try {
        if (const auto bytes = static_cast<state*>(context)->read(name, limit)) {
          *data = bytes->empty() ? "" : bytes->data();
          *size = bytes->size();
        }
        return 0;
      } catch (...) {
        static_cast<state*>(context)->failure = std::current_exception();
        return 1;
      }
    };
    try {
      return detail::result_of<tensoracle_bundle*>(tensoracle_bundle_read, supply, &reading, label.c_str());
    } catch (const error&) {
      if (reading.failure) std::rethrow_exception(reading.failure);
      throw;
    }
  }

  std::shared_ptr<tensoracle_bundle> handle_;
};

// Verifies a bundle folder. The GPU is not touched until a kernel is used.
inline bundle load_bundle(const std::string& root) {
  return bundle(detail::result_of<tensoracle_bundle*>(tensoracle_bundle_open, root.c_str()));
}

// Verifies a bundle folder and, if one is named, that a plugin library embeds it. Returns the bundle's
// digest.
inline std::string inspect_bundle(const std::string& root, const std::string& plugin = {}) {
  const bundle verified = load_bundle(root);
  if (!plugin.empty()) verified.check_plugin(plugin);
  return verified.digest();
}

}  // namespace tensoracle
