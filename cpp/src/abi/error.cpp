#include "abi/error.hpp"

#include <cstdio>
#include <new>

struct tensoracle_error {
  tensoracle_status status;
  std::string message;
  const char* kind;
};

namespace tensoracle::core {

std::string quote(std::string_view name) {
  constexpr size_t longest = 400;
  std::string quoted = "'";
  for (const char character : name.substr(0, longest)) {
    const auto byte = static_cast<unsigned char>(character);
    if (byte < 0x20 || byte == 0x7f) {
      char escape[8];
      std::snprintf(escape, sizeof escape, "\\x%02x", byte);
      quoted += escape;
    } else {
      quoted += character;
    }
  }
  return quoted + (name.size() > longest ? "...'" : "'");
}

tensoracle_status report_exception(tensoracle_error** error) noexcept {
  const auto report = [error](tensoracle_status status, const char* message, const char* kind) {
    if (!error) return status;
    try {
      *error = new tensoracle_error{status, message, kind};
    } catch (const std::bad_alloc&) {
      *error = nullptr;
    }
    return status;
  };
  try {
    throw;
  } catch (const Error& failure) {
    return report(failure.status, failure.what(), failure.kind);
  } catch (const std::bad_alloc&) {
    return report(TENSORACLE_OUT_OF_MEMORY, "out of memory", "");
  } catch (const std::exception& failure) {
    return report(TENSORACLE_INTERNAL_ERROR, failure.what(), "");
  } catch (...) {
    return report(TENSORACLE_INTERNAL_ERROR, "unknown exception", "");
  }
}

}  // namespace tensoracle::core

const char* tensoracle_version(void) { return TENSORACLE_VERSION_TEXT; }

// A failure leaves no error object only when there was no memory for one.
tensoracle_status tensoracle_error_status(const tensoracle_error* error) {
  return error ? error->status : TENSORACLE_OUT_OF_MEMORY;
}
const char* tensoracle_error_message(const tensoracle_error* error) {
  return error ? error->message.c_str() : "out of memory";
}
const char* tensoracle_error_kind(const tensoracle_error* error) { return error ? error->kind : ""; }
void tensoracle_error_destroy(tensoracle_error* error) { delete error; }
