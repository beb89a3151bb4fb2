#include "tensoracle/c/log.h"

#include "binding.hpp"

namespace tensoracle::python {
namespace {

void log_in_python(tensoracle_log_level level, const char* message) {
  if (!nb::is_alive()) return;
  const nb::gil_scoped_acquire gil;
  try {
    nb::module_::import_("logging").attr("getLogger")("tensoracle").attr("log")(level, "%s", decode(message));
  } catch (nb::python_error& failure) {
    // Ctrl-C may arrive while a handler runs. It is raised again once Python has control.
    failure.matches(PyExc_KeyboardInterrupt) ? PyErr_SetInterrupt()
                                             : failure.discard_as_unraisable("tensoracle's log");
  }
}

const part logging([](nb::module_&) { tensoracle_set_log_sink(log_in_python); });

}  // namespace
}  // namespace tensoracle::python
