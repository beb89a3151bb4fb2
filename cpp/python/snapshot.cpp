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
  ignored,  // not even that: a dictionary's value that may change freely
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
  using given_step = std::tuple<uintptr_t, uintptr_t, inspection, int64_t, uintptr_t>;

  // `steps` describe `root`. `tensor` is the class that defines data_ptr and _version.
  snapshot(const std::vector<given_step>& steps, nb::handle root, nb::handle tensor)
      : data_ptr_(tensor.attr("data_ptr")),
        version_(tensor.attr("_version")),
        get_(reinterpret_cast<descrgetfunc>(PyType_GetSlot(Py_TYPE(version_.ptr()), Py_tp_descr_get))) {
    if (!get_) throw nb::type_error("the tensor class's _version is no property");
    size_t position = 0;
    // Another thread has changed the tree already. With no steps, nothing matches.
    if (!learn(steps, position, root.ptr(), 0)) steps_.clear();
  }

  bool holds(nb::handle root) const {
    const step* next = steps_.data();
    return !steps_.empty() && matches(nullptr, root.ptr(), next);
  }

 private:
  struct step {
    uintptr_t key, id, address;
    int64_t number;
    Py_ssize_t place;  // where PyDict_Next finds it, so that the walk can jump over ignored values
    int32_t children;
    inspection look_at;
  };

  bool learn(const std::vector<given_step>& given, size_t& position, PyObject* object, Py_ssize_t place) {
    if (position == given.size()) return false;
    const auto& [key, id, look_at, number, address] = given[position++];
    if (look_at == inspection::ignored) return true;
    if (reinterpret_cast<uintptr_t>(object) != id) return false;
    const size_t own = steps_.size();
    steps_.push_back({key, id, address, number, place, 0, look_at});
    if (look_at == inspection::attributes) {
      const nb::object attributes = result_or_null(PyObject_GenericGetDict(object, nullptr));
      return attributes.is_valid() && learn(given, position, attributes.ptr(), 0);
    }
    if (look_at != inspection::dictionary && look_at != inspection::list) return true;
    if (!has_size(object, steps_[own])) return false;
    Py_ssize_t next = 0;
    for (Py_ssize_t index = 0; index < number; ++index) {
      const Py_ssize_t start = next;
      const size_t before = steps_.size();
      PyObject* item = look_at == inspection::list ? PyList_GetItem(object, index) : nullptr;
      if (!item && !PyDict_Next(object, &next, nullptr, &item)) return false;
      if (!learn(given, position, item, start)) return false;
      if (steps_.size() > before) ++steps_[own].children;
    }
    return true;
  }

  // Another object may have taken the address, so this checks the type too.
  static bool has_size(PyObject* object, const step& own) {
    return own.look_at == inspection::list ? PyList_Check(object) && PyList_Size(object) == own.number
                                           : PyDict_Check(object) && PyDict_Size(object) == own.number;
  }

  bool matches(PyObject* key, PyObject* object, const step*& next) const {
    const step& own = *next++;
    return reinterpret_cast<uintptr_t>(key) == own.key && reinterpret_cast<uintptr_t>(object) == own.id &&
           (own.look_at == inspection::nothing || content_matches(object, own, next));
  }

  bool content_matches(PyObject* object, const step& own, const step*& next) const {
    // A tensor's methods may run Python, which could drop the object meanwhile.
    const nb::object held = nb::borrow(object);
    switch (own.look_at) {
      case inspection::dictionary:
        return has_size(object, own) && values_match(object, own.children, next);
      case inspection::list:
        return has_size(object, own) && items_match(object, own.children, next);
      case inspection::attributes: {
        const nb::object attributes = result_or_null(PyObject_GenericGetDict(object, nullptr));
        return attributes.is_valid() && matches(nullptr, attributes.ptr(), next);
      }
      default:
        return is_integer(PyObject_CallFunctionObjArgs(data_ptr_.ptr(), object, nullptr), own.address) &&
               (own.look_at == inspection::address ||
                is_integer(get_(version_.ptr(), object, nullptr), static_cast<uint64_t>(own.number)));
    }
  }

  bool values_match(PyObject* dictionary, int32_t count, const step*& next) const {
    for (int32_t index = 0; index < count; ++index) {
      PyObject *key = nullptr, *value = nullptr;
      Py_ssize_t place = next->place;
      if (!PyDict_Next(dictionary, &place, &key, &value) || !matches(key, value, next)) return false;
    }
    return true;
  }

  bool items_match(PyObject* list, int32_t count, const step*& next) const {
    for (int32_t index = 0; index < count; ++index) {
      if (index >= PyList_Size(list) || !matches(nullptr, PyList_GetItem(list, index), next)) return false;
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
    return found.is_valid() && PyLong_Check(result) && PyLong_AsUnsignedLongLongMask(result) == expected;
  }

  std::vector<step> steps_;
  // Calling these directly saves two attribute lookups for each tensor.
  const nb::object data_ptr_, version_;
  const descrgetfunc get_;
};

const part snapshots([](nb::module_& m) {
  nb::enum_<inspection>(m, "Inspection")
      .value("IGNORED", inspection::ignored)
      .value("NOTHING", inspection::nothing)
      .value("DICTIONARY", inspection::dictionary)
      .value("LIST", inspection::list)
      .value("ATTRIBUTES", inspection::attributes)
      .value("ADDRESS", inspection::address)
      .value("VERSION", inspection::version);
  nb::class_<snapshot>(m, "Snapshot")
      .def(nb::init<const std::vector<snapshot::given_step>&, nb::handle, nb::handle>(), "steps"_a, "root"_a,
           "tensor"_a)
      .def("holds", &snapshot::holds, "root"_a);
});

}  // namespace
}  // namespace tensoracle::python
