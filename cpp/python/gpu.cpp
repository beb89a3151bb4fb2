#include "tensoracle/gpu.hpp"

#include <nanobind/stl/optional.h>

#include "binding.hpp"
#include "dlpack.hpp"
#include "tensoracle/c/backend.h"

namespace tensoracle::python {
namespace {

const part gpus([](nb::module_& m) {
  m.def(
      "gpu_describe", [](int device) { return std::string(describe_gpu(device).json()); }, "device"_a,
      without_gil());
  m.def("gpu_push", [](int device) { detail::call(tensoracle_gpu_push, device); }, "device"_a, without_gil());
  m.def(
      "backend_advice",
      [](const char* backend, int capability) {
        return document::from(tensoracle_backend_advise, backend, capability).string("/advice");
      },
      "backend"_a, "compute_capability"_a, "What to do if this backend refuses such a GPU; otherwise empty.");
  m.def("current_stream_of", &current_stream_of, "array"_a);
  m.def("gpu_current", &tensoracle_gpu_current);
  m.def("gpu_pop", &tensoracle_gpu_pop);
});

}  // namespace
}  // namespace tensoracle::python
