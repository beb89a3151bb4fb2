// Keeps the process from ending under a thread that is inside TensorRT.
//
// Python does not wait for daemon threads. One that is inside TensorRT when the interpreter ends is unwound
// through C++ frames that forbid it, or meets destroyed statics. So after the last atexit handler the gate
// shuts: the process waits for the calls that have begun, and other threads stop for good at their next.
#pragma once

#include <optional>

#include "binding.hpp"
#include "tensoracle/callback.hpp"

namespace tensoracle::python {

// A call that may reach TensorRT. Needs the GIL at both ends.
class inside_gate {
 public:
  inside_gate();
  ~inside_gate();
  inside_gate(const inside_gate&) = delete;
  inside_gate& operator=(const inside_gate&) = delete;
};

// The GIL, for a callback from the library, which runs inside the gate.
class held_gil {
 public:
  held_gil();
  ~held_gil();

 private:
  PyGILState_STATE state_;
  std::optional<inside_gate> gate_;
};

bool gate_is_shut();

// `task` runs when the gate has shut and the calls have ended, while Python is still whole.
void when_gate_shuts(void (*task)());

// For an exception with no caller to go to. The main thread raises it once Python has control again, since it
// may be a signal handler's; any other thread reports it.
void raise_later(nb::python_error& failure);

// Runs calls of the library that may call the backend, without the GIL.
template <class Calls>
void with_backend(Calls&& calls) {
  const inside_gate gate;
  const released_gil release;
  detail::thread_barrier::around(calls);
}

// Destroys a handle from an object's destructor. After the gate has shut it is left to the system.
template <class Handle>
void destroy_with_backend(Handle& handle) noexcept {
  if (gate_is_shut()) return static_cast<void>(handle.release());
  const nb::error_scope raised;
  try {
    with_backend([&] { handle.reset(); });
  } catch (nb::python_error& failure) {
    raise_later(failure);
  } catch (const std::exception& failure) {
    tensoracle_log(TENSORACLE_LOG_WARNING, failure.what());
  }
}

}  // namespace tensoracle::python
