#include "tensoracle/c/log.h"

#include "exit_gate.hpp"

namespace tensoracle::python {
namespace {

void log_in_python(tensoracle_log_level level, const char* message) {
  if (!nb::is_alive()) return;
  const held_gil gil;
  try {
    nb::module_::import_("logging").attr("getLogger")("tensoracle").attr("log")(level, "%s", decode(message));
  } catch (nb::python_error& failure) {
    raise_later(failure);
  }
}

const part logging([](nb::module_&) { tensoracle_set_log_sink(log_in_python); });

}  // namespace
}  // namespace tensoracle::python
