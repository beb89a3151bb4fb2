// Tells whether a tree of Python objects, such as a PyTorch module, is still as it was.
//
// A compiled module asks on every call, and BERT-base has about 5,000 attributes, so the walk is native. It
// keeps addresses and no references: the tree's owner can still free it.
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "binding.hpp"

namespace tensoracle::python {
namespace {

// What to look at, beyond an object's identity.
enum class inspection {
  nothing,
  dictionary,  // its size is the step's `number`; the steps of its values follow
  list,        // likewise
  attributes,  // the step of its __dict__ follows
  address,     // a tensor, whose data_ptr() is `address`
  version,     // and whose _version is `number` too
};

class snapshot {
 public:
  // The id of its key in a dictionary, or 0; the object's id; and what else to expect. In depth-first order.
  using step = std::tuple<uintptr_t, uintptr_t, inspection, int64_t, uintptr_t>;

  explicit snapshot(std::vector<step> steps) : steps_(std::move(steps)) {}

  bool holds(nb::handle root) const {
    size_t position = 0;
    return matches(nullptr, root.ptr(), position);
  }

 private:
  bool matches(PyObject* key, PyObject* object, size_t& position) const {
    if (position == steps_.size()) return false;
    const auto& [key_id, id, look_at, number, address] = steps_[position++];
    if (reinterpret_cast<uintptr_t>(key) != key_id || reinterpret_cast<uintptr_t>(object) != id) return false;
    if (look_at == inspection::nothing) return true;
    // Another object may have taken the address, so each case checks the type. A tensor's methods may run
    // Python, which could drop the object meanwhile.
    const nb::object held = nb::borrow(object);
    switch (look_at) {
      case inspection::dictionary:
        return PyDict_Check(object) && PyDict_Size(object) == number && values_match(object, position);
      case inspection::list:
        return PyList_Check(object) && PyList_Size(object) == number && items_match(object, position);
      case inspection::attributes: {
        const nb::object attributes = result_or_null(PyObject_GenericGetDict(object, nullptr));
        return attributes.is_valid() && matches(nullptr, attributes.ptr(), position);
      }
      default:
        return is_integer(PyObject_CallMethodObjArgs(object, data_ptr_.ptr(), nullptr), address) &&
               (look_at == inspection::address ||
                is_integer(PyObject_GetAttr(object, version_.ptr()), static_cast<uint64_t>(number)));
    }
  }

  bool values_match(PyObject* dictionary, size_t& position) const {
    PyObject *key = nullptr, *value = nullptr;
    for (Py_ssize_t place = 0; PyDict_Next(dictionary, &place, &key, &value);) {
      if (!matches(key, value, position)) return false;
    }
    return true;
  }

  bool items_match(PyObject* list, size_t& position) const {
    for (Py_ssize_t index = 0; index < PyList_Size(list); ++index) {
      if (!matches(nullptr, PyList_GetItem(list, index), position)) return false;
    }
    return true;
  }

  // An object that no longer has the attribute has changed. Ctrl-C goes on to the caller.
  static nb::object result_or_null(PyObject* result) {
    if (!result && !PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
    if (!result) PyErr_Clear();
    return nb::steal(result);
  }

  static bool is_integer(PyObject* result, uint64_t expected) {
    const nb::object found = result_or_null(result);
    uint64_t value = 0;
    return found.is_valid() && nb::try_cast(found, value) && value == expected;
  }

  const std::vector<step> steps_;
  const nb::object data_ptr_ = nb::steal(PyUnicode_InternFromString("data_ptr"));
  const nb::object version_ = nb::steal(PyUnicode_InternFromString("_version"));
};

const part snapshots([](nb::module_& m) {
  nb::enum_<inspection>(m, "Inspection")
      .value("NOTHING", inspection::nothing)
      .value("DICTIONARY", inspection::dictionary)
      .value("LIST", inspection::list)
      .value("ATTRIBUTES", inspection::attributes)
      .value("ADDRESS", inspection::address)
      .value("VERSION", inspection::version);
  nb::class_<snapshot>(m, "Snapshot")
      .def(nb::init<std::vector<snapshot::step>>(), "steps"_a)
      .def("holds", &snapshot::holds, "root"_a);
});

}  // namespace
}  // namespace tensoracle::python
