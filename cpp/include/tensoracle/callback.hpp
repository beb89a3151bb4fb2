// Carries an exception around the C ABI, from a callback to the call that ran it.
#pragma once

#include <exception>
#include <utility>

#include "tensoracle/base.hpp"

namespace tensoracle::detail {

class callback_barrier {
 public:
  // The body of a callback. Returns what the callback should.
  template <class Body>
  int run(Body&& body) noexcept {
    try {
      body();
      return 0;
    } catch (...) {
      pending_ = std::current_exception();
      return 1;
    }
  }

  // As detail::call, but a callback's failure is thrown as the exception that caused it.
  template <class... Arguments>
  void call(Arguments&&... arguments) {
    try {
      detail::call(std::forward<Arguments>(arguments)...);
    } catch (const error& failure) {
      if (failure.status() != TENSORACLE_CALLBACK_FAILED || !pending_) throw;
      std::rethrow_exception(std::exchange(pending_, nullptr));
    }
  }

 private:
  std::exception_ptr pending_;
};

}  // namespace tensoracle::detail
