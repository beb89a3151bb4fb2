#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>

#include <mutex>

#include "network.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace {

using input_rows = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using output_rows = nb::ndarray<nb::numpy, float, nb::ndim<2>>;

class model {
 public:
  model(const std::filesystem::path& weights, int64_t width)
      : engine_(tensoracle::open_engine(cpp_mlp::declare(weights, width), cpp_mlp::define)),
        execution_(engine_.create_execution({tensoracle::specialization::eager})),
        width_(width) {}

  const tensoracle::entry& entry() const { return engine_.entry(); }

  output_rows infer(const input_rows& x) {
    std::unique_ptr<tensoracle::tensor> y;
    {
      const nb::gil_scoped_release released;
      const std::lock_guard lock(mutex_);
      const tensoracle::dims shape(x.shape_ptr(), x.shape_ptr() + 2);
      auto results = execution_.run({{"x", tensoracle::on_host(x.data(), shape)}});
      y = std::make_unique<tensoracle::tensor>(std::move(results.at("y")));
    }
    const nb::capsule owner(y.get(),
                            [](void* kept) noexcept { delete static_cast<tensoracle::tensor*>(kept); });
    tensoracle::tensor& result = *y.release();
    return output_rows(result.data(), {x.shape(0), static_cast<size_t>(result.shape()[1])}, owner);
  }

  void enqueue(uintptr_t x, uintptr_t y, int64_t rows, uintptr_t stream) {
    const std::lock_guard lock(mutex_);
    // Only when they change: a call that is being captured in a CUDA graph must leave the shapes alone.
    if (rows_ != rows) {
      rows_.reset();
      execution_.set_input_shapes({{"x", {rows, width_}}});
      rows_ = rows;
    }
    execution_.enqueue({{"x", reinterpret_cast<void*>(x)}, {"y", reinterpret_cast<void*>(y)}},
                       reinterpret_cast<cudaStream_t>(stream));
  }

 private:
  tensoracle::engine engine_;
  tensoracle::execution execution_;
  std::mutex mutex_;  // an execution is for one thread at a time
  int64_t width_;
  std::optional<int64_t> rows_;
};

// Raises what tensoracle's Python API would have.
void translate(const std::exception_ptr& exception, void*) {
  try {
    std::rethrow_exception(exception);
  } catch (const tensoracle::error& failure) {
    const nb::object from_status = nb::module_::import_("tensoracle.core.errors").attr("from_status");
    const nb::object raised = from_status(failure.status(), failure.what(), failure.kind());
    PyErr_SetObject(raised.type().ptr(), raised.ptr());
  }
}

}  // namespace

NB_MODULE(_native, m) {
  using without_gil = nb::call_guard<nb::gil_scoped_release>;
  nb::register_exception_translator(translate);
  nb::class_<tensoracle::entry>(m, "Entry")
      .def_ro("path", &tensoracle::entry::path)
      .def_ro("key", &tensoracle::entry::key)
      .def_ro("built", &tensoracle::entry::built)
      .def_ro("reason", &tensoracle::entry::reason);
  m.def(
      "build",
      [](const std::filesystem::path& weights, int64_t width) {
        return tensoracle::build_engine(cpp_mlp::declare(weights, width), cpp_mlp::define);
      },
      "weights"_a, "width"_a, without_gil());
  nb::class_<model>(m, "Model")
      .def(nb::init<const std::filesystem::path&, int64_t>(), "weights"_a, "width"_a, without_gil())
      .def_prop_ro("entry", &model::entry)
      .def("infer", &model::infer, "x"_a)
      .def("enqueue", &model::enqueue, "x"_a, "y"_a, "rows"_a, "stream"_a, without_gil());
}
