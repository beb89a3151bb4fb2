// The one exception of the core, and the barrier that keeps exceptions inside the library.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

#include "tensoracle/c/base.h"

namespace tensoracle::core {

class Error : public std::runtime_error {
 public:
  // `cause` must be a literal: see tensoracle_error_kind.
  Error(tensoracle_status code, const std::string& message, const char* cause = "")
      : std::runtime_error(message), status(code), kind(cause) {}

  tensoracle_status status;
  const char* kind;
};

// Joins strings and numbers into a message.
template <class... Parts>
std::string text(const Parts&... parts) {
  std::string joined;
  const auto append = [&joined](const auto& part) {
    if constexpr (std::is_arithmetic_v<std::decay_t<decltype(part)>>) {
      joined += std::to_string(part);
    } else {
      joined += part;
    }
  };
  (append(parts), ...);
  return joined;
}

template <class... Parts>
[[noreturn]] void fail(tensoracle_status status, const Parts&... parts) {
  throw Error(status, text(parts...));
}

// A name from a file or a user, quoted for a message: control characters escaped, and shortened if it is
// huge.
std::string quote(std::string_view name);

// Turns the exception being handled into a status and an error object.
tensoracle_status report_exception(tensoracle_error** error) noexcept;

// The body of every C function that can fail.
template <class Body>
tensoracle_status guard(tensoracle_error** error, Body&& body) noexcept {
  try {
    body();
    return TENSORACLE_OK;
  } catch (...) {
    return report_exception(error);
  }
}

// A C caller's pointer that must not be NULL.
template <class T>
T* required(T* pointer, const char* name) {
  if (!pointer) fail(TENSORACLE_INVALID_ARGUMENT, name, " is NULL");
  return pointer;
}

}  // namespace tensoracle::core
