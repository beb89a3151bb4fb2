// The C ABI's errors, handles and documents as owning C++ types.
#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

#include "tensoracle/c/base.h"

namespace tensoracle {

// Every failure of the C++ API.
class error : public std::runtime_error {
 public:
  error(tensoracle_status status, const std::string& message, std::string kind = {})
      : std::runtime_error(message), status_(status), kind_(std::move(kind)) {}

  tensoracle_status status() const noexcept { return status_; }
  const std::string& kind() const noexcept { return kind_; }

 private:
  tensoracle_status status_;
  std::string kind_;
};

namespace detail {

template <auto Destroy>
struct destroyer {
  template <class Handle>
  void operator()(Handle* handle) const noexcept {
    Destroy(handle);
  }
};

template <class Handle, auto Destroy>
using owned = std::unique_ptr<Handle, destroyer<Destroy>>;

// Calls a C function, supplying its last parameter, and throws its failure.
template <class Function, class... Arguments>
void call(Function function, Arguments&&... arguments) {
  tensoracle_error* raw = nullptr;
  const tensoracle_status status = function(std::forward<Arguments>(arguments)..., &raw);
  if (status == TENSORACLE_OK) return;
  const owned<tensoracle_error, tensoracle_error_destroy> failure(raw);
  throw error(status, tensoracle_error_message(raw), tensoracle_error_kind(raw));
}

// Calls a C function whose last two parameters are its result and the error.
template <class Result, class Function, class... Arguments>
Result result_of(Function function, Arguments&&... arguments) {
  Result result{};
  call(function, std::forward<Arguments>(arguments)..., &result);
  return result;
}

}  // namespace detail

// A JSON value, read by JSON pointer: `listing.string("/entries/0/name")`.
class document {
 public:
  explicit document(tensoracle_document* adopted) : handle_(adopted, tensoracle_document_destroy) {}

  // Calls a C function whose result is a document.
  template <class Function, class... Arguments>
  static document from(Function function, Arguments&&... arguments) {
    return document(detail::result_of<tensoracle_document*>(function, std::forward<Arguments>(arguments)...));
  }

  const char* json() const { return tensoracle_document_json(handle_.get()); }
  std::string string(const std::string& pointer, const char* otherwise = "") const {
    const char* text = tensoracle_document_string(handle_.get(), pointer.c_str());
    return text ? text : otherwise;
  }
  int64_t integer(const std::string& pointer, int64_t otherwise = 0) const {
    return tensoracle_document_integer(handle_.get(), pointer.c_str(), otherwise);
  }
  double number(const std::string& pointer, double otherwise = 0) const {
    return tensoracle_document_number(handle_.get(), pointer.c_str(), otherwise);
  }
  size_t size(const std::string& pointer = "") const {
    return tensoracle_document_size(handle_.get(), pointer.c_str());
  }

 private:
  std::shared_ptr<tensoracle_document> handle_;
};

}  // namespace tensoracle
