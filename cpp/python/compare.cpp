#include "tensoracle/compare.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "dlpack.hpp"

namespace tensoracle::python {
namespace {

// An array that is held for a comparison.
class compared_array {
 public:
  // NumPy's arrays come as buffers: DLPack carries neither ml_dtypes' types nor a foreign byte order.
  compared_array(nb::handle words, tensoracle_dtype dtype, bool byte_swapped) : operand(nullptr, dtype) {
    view_ = nb::steal(PyMemoryView_FromObject(words.ptr()));
    Py_buffer buffer;
    if (!view_ || PyObject_GetBuffer(view_.ptr(), &buffer, PyBUF_STRIDES) != 0) throw nb::python_error();
    const bool fits = buffer.itemsize * 8 == tensoracle_dtype_bits(dtype);
    shape.assign(buffer.shape, buffer.shape + buffer.ndim);
    strides_.assign(buffer.strides, buffer.strides + buffer.ndim);
    operand.data = buffer.buf;
    operand.strides = strides_.data();
    operand.byte_swapped = byte_swapped;
    PyBuffer_Release(&buffer);
    if (!fits) throw error(TENSORACLE_INVALID_ARGUMENT, "the buffer's elements are not of the type's size");
  }

  compared_array(nb::handle array, const std::string& label)
      : operand(nullptr, TENSORACLE_DTYPE_UNKNOWN), borrowed_(std::in_place, array, 0, label.c_str()) {
    const dl_tensor& tensor = borrowed_->tensor();
    shape.assign(tensor.shape, tensor.shape + tensor.ndim);
    for (int32_t axis = 0; tensor.strides && axis < tensor.ndim; ++axis) {
      strides_.push_back(tensor.strides[axis] * (tensor.dtype.bits / 8));
    }
    operand.data = borrowed_->data();
    operand.dtype = borrowed_->dtype();
    operand.strides = strides_.empty() ? nullptr : strides_.data();
    operand.on_gpu = borrowed_->on_gpu();
    operand.device = borrowed_->device();
  }
  compared_array(const compared_array&) = delete;

  compare_operand operand;
  std::vector<int64_t> shape;

 private:
  std::vector<int64_t> strides_;
  nb::object view_;
  std::optional<borrowed_array> borrowed_;
};

comparison compare_arrays(const compared_array& candidate, const compared_array& reference,
                          std::optional<std::pair<double, double>> tolerance, bool allow_matching_nonfinite,
                          uint32_t threads, bool portable) {
  if (candidate.shape != reference.shape) throw error(TENSORACLE_INVALID_ARGUMENT, "the shapes differ");
  compare_options options =
      tolerance ? compare_options(tolerance->first, tolerance->second) : compare_options();
  options.allow_matching_nonfinite = allow_matching_nonfinite;
  options.threads = threads;
  options.portable = portable;
  return compare_outputs(candidate.operand, reference.operand, candidate.shape, options);
}

const part comparisons([](nb::module_& m) {
  nb::class_<compared_array>(m, "ComparedArray")
      .def(nb::init<nb::handle, tensoracle_dtype, bool>(), "words"_a, "dtype"_a, "byte_swapped"_a)
      .def(nb::init<nb::handle, const std::string&>(), "array"_a, "label"_a)
      .def_ro("shape", &compared_array::shape)
      .def_prop_ro("dtype", [](const compared_array& array) { return array.operand.dtype; });
  using element = tensoracle_compare_element;
  nb::class_<element>(m, "ComparedElement")
      .def_ro("index", &element::index)
      .def_ro("candidate", &element::candidate)
      .def_ro("reference", &element::reference)
      .def_ro("candidate_integer", &element::candidate_integer)
      .def_ro("reference_integer", &element::reference_integer);
  nb::class_<comparison>(m, "Comparison")
      .def_ro("element_count", &comparison::element_count)
      .def_ro("candidate_nonfinite_count", &comparison::candidate_nonfinite_count)
      .def_ro("reference_nonfinite_count", &comparison::reference_nonfinite_count)
      .def_ro("matching_nonfinite_count", &comparison::matching_nonfinite_count)
      .def_ro("mismatch_count", &comparison::mismatch_count)
      .def_ro("max_absolute_error", &comparison::max_absolute_error)
      .def_ro("relative_l2_error", &comparison::relative_l2_error)
      .def_ro("cosine_similarity", &comparison::cosine_similarity)
      .def_ro("worst", &comparison::worst)
      .def_ro("first_mismatch", &comparison::first_mismatch)
      .def_ro("first_nonfinite", &comparison::first_nonfinite);
  m.def("compare_arrays", &compare_arrays, "candidate"_a, "reference"_a, "tolerance"_a.none(),
        "allow_matching_nonfinite"_a, "threads"_a, "portable"_a = false, without_gil());
});

}  // namespace
}  // namespace tensoracle::python
