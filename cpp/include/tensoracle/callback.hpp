// Carries an exception around the C ABI, from a callback to the call that ran it.
#pragma once

#include <exception>
#include <utility>

#include "tensoracle/base.hpp"
#include "tensoracle/c/log.h"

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

// The same for callbacks that threads share, such as a backend's. The library may go on after one fails, as
// in a teardown; the exception is thrown all the same.
class thread_barrier {
 public:
  // The body of a callback. With no `around` to throw its exception, that is logged.
  template <class Body>
  static int run(Body&& body) noexcept {
    try {
      body();
      return 0;
    } catch (const std::exception& failure) {
      if (!pending_) tensoracle_log(TENSORACLE_LOG_WARNING, failure.what());
      keep();
    } catch (...) {
      keep();
    }
    return 1;
  }

  // Runs `calls`, which call the library.
  template <class Calls>
  static void around(Calls&& calls) {
    std::exception_ptr own;
    std::exception_ptr* const outer = std::exchange(pending_, &own);
    run(calls);
    pending_ = outer;
    if (own) std::rethrow_exception(own);
  }

 private:
  // The first failure is the cause of any later one.
  static void keep() noexcept {
    if (pending_ && !*pending_) *pending_ = std::current_exception();
  }

  static inline thread_local std::exception_ptr* pending_ = nullptr;
};

}  // namespace tensoracle::detail
