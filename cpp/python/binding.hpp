// What the parts of the Python module share. They use the library through its public headers only.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include <string_view>

#include "tensoracle/base.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace tensoracle::python {

// Lets other threads run Python. Unlike nanobind's, it survives the interpreter's end: Python ends a daemon
// thread that asks for the GIL then by unwinding its stack, which aborts the process in a destructor.
class released_gil {
 public:
  released_gil() noexcept : state_(PyEval_SaveThread()) {}
  ~released_gil();
  released_gil(const released_gil&) = delete;
  released_gil& operator=(const released_gil&) = delete;

 private:
  PyThreadState* state_;
};

using without_gil = nb::call_guard<released_gil>;

// The bytes of an object with the buffer protocol, held for this object's lifetime. Needs the GIL at both
// ends.
class byte_view {
 public:
  explicit byte_view(nb::handle object) {
    if (PyObject_GetBuffer(object.ptr(), &buffer_, PyBUF_SIMPLE) != 0) throw nb::python_error();
  }
  ~byte_view() { PyBuffer_Release(&buffer_); }
  byte_view(const byte_view&) = delete;
  byte_view& operator=(const byte_view&) = delete;

  const void* data() const { return buffer_.buf; }
  size_t size() const { return static_cast<size_t>(buffer_.len); }

 private:
  Py_buffer buffer_;
};

// Text that may hold a path, whose bytes need not be UTF-8.
inline nb::str decode(std::string_view bytes) {
  return nb::steal<nb::str>(
      PyUnicode_DecodeUTF8(bytes.data(), static_cast<Py_ssize_t>(bytes.size()), "backslashreplace"));
}

// Each file of the module adds its part with one static object: `const part digests([](nb::module_& m)
// {...});`
struct part {
  explicit part(void (*bind)(nb::module_&));
};

}  // namespace tensoracle::python
