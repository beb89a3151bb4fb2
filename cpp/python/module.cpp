#include <vector>

#include "binding.hpp"

namespace tensoracle::python {
namespace {

std::vector<void (*)(nb::module_&)>& parts() {
  static std::vector<void (*)(nb::module_&)> all;
  return all;
}

void raise_in_python(const std::exception_ptr& exception, void*) {
  try {
    std::rethrow_exception(exception);
  } catch (const error& failure) {
    try {
      const nb::object raised =
          nb::module_::import_("tensoracle.core.errors")
              .attr("from_status")(failure.status(), decode(failure.what()), failure.kind());
      PyErr_SetObject(raised.type().ptr(), raised.ptr());
    } catch (nb::python_error& interruption) {
      // A signal's handler raised while the error was being made.
      interruption.restore();
    }
  }
}

}  // namespace

part::part(void (*bind)(nb::module_&)) { parts().push_back(bind); }

}  // namespace tensoracle::python

NB_MODULE(_native, m) {
  // Engines that a program keeps in globals are still alive at exit; that is not a leak.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(tensoracle::python::raise_in_python);
  m.def("version", &tensoracle_version);
  for (const auto bind : tensoracle::python::parts()) bind(m);
}
