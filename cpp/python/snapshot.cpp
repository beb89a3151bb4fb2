// Tells whether a tree of Python objects, such as a PyTorch module, is still as it was.
//
// A compiled module asks on every call, and BERT-base has about 5,000 attributes, so the walk is native. It
// keeps addresses and no references: the tree's owner can still free it.
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "binding.hpp"

namespace tensoracle::python {
namespace {

// What to look at, beyond an object's identity.
enum class inspection {
  ignored,  // not even that: a dictionary's value that may change freely
  nothing,
  dictionary,  // its size is the step's `number`; the steps of its values follow
  variables,   // a dictionary that may gain other entries
  list,        // its size is `number`; the steps of its items follow
  referents,   // likewise for all that it refers to, as gc.get_referents lists that
  weak,        // a weak reference; the step of its object follows
  attributes,  // its class's id is `address`; the step of its __dict__ follows
  address,     // a tensor, whose data_ptr() is `address`
  version,     // and whose _version is `number` too
};

// What the garbage collector sees, such as a function's code, globals, defaults and closure. It stops at one
// more than `expected`.
std::vector<nb::object> referents_of(PyObject* object, size_t expected) {
  std::vector<nb::object> found;
  const bool is_static_type =
      PyType_Check(object) &&
      !(PyType_GetFlags(reinterpret_cast<PyTypeObject*>(object)) & Py_TPFLAGS_HEAPTYPE);
  if (is_static_type || !PyType_IS_GC(Py_TYPE(object))) return found;
  // No exception may pass through Python's frames, so the visits allocate nothing.
  found.reserve(expected + 1);
  const visitproc visit = [](PyObject* referent, void* list) {
    auto& own = *static_cast<std::vector<nb::object>*>(list);
    own.push_back(nb::borrow(referent));
    return own.size() == own.capacity() ? 1 : 0;
  };
  reinterpret_cast<traverseproc>(PyType_GetSlot(Py_TYPE(object), Py_tp_traverse))(object, visit, &found);
  return found;
}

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

  static nb::object attributes_of(nb::handle value) {
    nb::object found = result_or_null(PyObject_GenericGetDict(value.ptr(), nullptr));
    return found.is_valid() ? found : nb::none();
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
    const auto learn_child = [&](PyObject* child, Py_ssize_t start = 0) {
      const size_t before = steps_.size();
      if (!child || !learn(given, position, child, start)) return false;
      if (steps_.size() > before) ++steps_[own].children;
      return true;
    };
    switch (look_at) {
      case inspection::weak:
      case inspection::attributes:
        return learn_child(only_child(object, steps_[own]).ptr());
      case inspection::list:
      case inspection::referents:
        return all_items(object, steps_[own], learn_child);
      case inspection::dictionary:
      case inspection::variables:
        if (!is_dictionary(object, steps_[own])) return false;
        for (Py_ssize_t count = 0, next = 0; count < steps_[own].number; ++count) {
          const Py_ssize_t start = next;
          PyObject* value = nullptr;
          if (!PyDict_Next(object, &next, nullptr, &value) || !learn_child(value, start)) return false;
        }
        return true;
      default:
        return true;
    }
  }

  // Another object may have taken an address, so each of these three checks the type too.
  static bool is_dictionary(PyObject* object, const step& own) {
    return PyDict_Check(object) &&
           (own.look_at == inspection::variables || PyDict_Size(object) == own.number);
  }

  // Null if the object is of another type.
  static nb::object only_child(PyObject* object, const step& own) {
    if (own.look_at == inspection::weak) {
      return PyWeakref_CheckRefExact(object) ? result_or_null(PyObject_CallNoArgs(object)) : nb::object();
    }
    if (reinterpret_cast<uintptr_t>(Py_TYPE(object)) != own.address) return {};
    return result_or_null(PyObject_GenericGetDict(object, nullptr));
  }

  // Whether the object has `own.number` items or referents, and `test` holds for each. `own` is a copy,
  // since `test` may add steps.
  template <typename Test>
  static bool all_items(PyObject* object, const step own, Test test) {
    if (own.look_at == inspection::referents) {
      const std::vector<nb::object> found = referents_of(object, static_cast<size_t>(own.number));
      return found.size() == static_cast<size_t>(own.number) &&
             std::all_of(found.begin(), found.end(), [&](const nb::object& one) { return test(one.ptr()); });
    }
    if (!PyList_Check(object) || PyList_Size(object) != own.number) return false;
    for (Py_ssize_t index = 0; index < own.number; ++index) {
      if (index >= PyList_Size(object) || !test(PyList_GetItem(object, index))) return false;
    }
    return true;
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
      case inspection::variables:
        return is_dictionary(object, own) && values_match(object, own.children, next);
      case inspection::list:
      case inspection::referents:
        return all_items(object, own, [&](PyObject* item) { return matches(nullptr, item, next); });
      case inspection::weak:
      case inspection::attributes: {
        const nb::object child = only_child(object, own);
        return child.is_valid() && matches(nullptr, child.ptr(), next);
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
      .value("VARIABLES", inspection::variables)
      .value("LIST", inspection::list)
      .value("REFERENTS", inspection::referents)
      .value("WEAK", inspection::weak)
      .value("ATTRIBUTES", inspection::attributes)
      .value("ADDRESS", inspection::address)
      .value("VERSION", inspection::version);
  nb::class_<snapshot>(m, "Snapshot")
      .def(nb::init<const std::vector<snapshot::given_step>&, nb::handle, nb::handle>(), "steps"_a, "root"_a,
           "tensor"_a)
      .def("holds", &snapshot::holds, "root"_a)
      .def_static("attributes_of", &snapshot::attributes_of, "value"_a.none(),
                  "Its own __dict__, whatever its class pretends; None if it has none.");
});

}  // namespace
}  // namespace tensoracle::python
