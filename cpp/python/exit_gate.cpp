#include "exit_gate.hpp"

#include <cxxabi.h>
#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <thread>
#include <vector>

#include "tensoracle/c/backend.h"

namespace tensoracle::python {
namespace {

// The GIL guards these.
thread_local int gate_depth = 0;
int threads_inside = 0;
bool exit_handlers_ran = false, shut = false;
unsigned long main_thread = 0, exiting_thread = 0;

std::vector<void (*)()>& tasks_at_exit() {
  static std::vector<void (*)()> all;
  return all;
}

[[noreturn]] void stop_for_good() {
  while (true) pause();
}

void stop_if_shut() {
  if (!shut || gate_depth > 0 || PyThread_get_thread_ident() == exiting_thread) return;
  PyEval_SaveThread();
  stop_for_good();
}

// atexit lets go of its handlers' arguments once all handlers have run, and before it stops daemon threads. A
// handler of our own would be too early: one that was registered before it may still need a worker's results.
void shut_gate(void*) noexcept {
  if (!exit_handlers_ran) return;
  shut = true;
  exiting_thread = PyThread_get_thread_ident();
  // A kernel that never ends must not keep the process for ever.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (threads_inside > (gate_depth > 0)) {
    if (std::chrono::steady_clock::now() > deadline) return;
    const released_gil release;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  for (const auto task : tasks_at_exit()) task();
}

int raise_now(void* exception) {
  const nb::object raised = nb::steal(static_cast<PyObject*>(exception));
  PyErr_SetObject(raised.type().ptr(), raised.ptr());
  return -1;
}

nb::object call_backend(nb::handle work) {
  nb::object result;
  auto body = [&] {
    const held_gil gil;
    result = work();
  };
  with_backend([&] {
    tensoracle_backend_call(
        [](void* user) { detail::thread_barrier::run(*static_cast<decltype(body)*>(user)); }, &body);
  });
  return result;
}

nb::object call_shielded(nb::handle function, const nb::args& arguments) {
  try {
    return function(*arguments);
  } catch (nb::python_error& failure) {
    raise_later(failure);
    return nb::bool_(false);
  }
}

nb::object after_signals(nb::object value, nb::handle) {
  while (PyErr_CheckSignals() != 0) {
    nb::python_error failure;
    raise_later(failure);
  }
  return value;
}

const part gates([](nb::module_& m) {
  main_thread =
      nb::cast<unsigned long>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  // Only the thread that forked lives on.
  pthread_atfork(nullptr, nullptr, [] {
    threads_inside = gate_depth > 0;
    main_thread = PyThread_get_thread_ident();
  });
  nb::module_::import_("atexit").attr("register")(
      nb::cpp_function([](nb::handle) { exit_handlers_ran = true; }), nb::capsule(&shut, shut_gate));
  m.def("call_backend", &call_backend, "work"_a,
        "Calls `work`, which calls TensorRT. The process does not end meanwhile, and what this thread closes "
        "is "
        "torn down afterwards.");
  m.def("call_shielded", &call_shielded,
        nb::sig("def call_shielded(function: object, /, *arguments: object) -> object"),
        "Calls `function` for a caller that would swallow its exception, and has that raised later. The "
        "result is then False.");
  m.def("after_signals", &after_signals, "value"_a, "owner"_a,
        "Runs the handlers of waiting signals, shielded likewise, and returns `value`.");
  m.def("is_exiting", &gate_is_shut);
});

}  // namespace

released_gil::~released_gil() {
  try {
    PyEval_RestoreThread(state_);
  } catch (const abi::__forced_unwind&) {
    stop_for_good();
  }
}

inside_gate::inside_gate() {
  stop_if_shut();
  if (gate_depth++ == 0) ++threads_inside;
}

inside_gate::~inside_gate() {
  if (--gate_depth == 0) --threads_inside;
  stop_if_shut();
}

held_gil::held_gil() {
  try {
    state_ = PyGILState_Ensure();
  } catch (const abi::__forced_unwind&) {
    stop_for_good();
  }
  gate_.emplace();
}

held_gil::~held_gil() {
  gate_.reset();
  PyGILState_Release(state_);
}

bool gate_is_shut() { return shut; }

void when_gate_shuts(void (*task)()) { tasks_at_exit().push_back(task); }

void raise_later(nb::python_error& failure) {
  const bool on_main = PyThread_get_thread_ident() == main_thread;
  if (on_main && !shut && Py_AddPendingCall(raise_now, failure.value().ptr()) == 0) {
    failure.value().inc_ref();
  } else {
    failure.discard_as_unraisable("tensoracle");
  }
}

}  // namespace tensoracle::python
