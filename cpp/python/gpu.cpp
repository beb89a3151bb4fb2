#include "tensoracle/gpu.hpp"

#include "binding.hpp"
#include "dlpack.hpp"
#include "host_tensors.hpp"
#include "tensoracle/c/backend.h"

namespace tensoracle::python {
namespace {

nb::ndarray<nb::array_api> copy_to_gpu(const host_tensor& tensor, int device) {
  const auto& [name, dtype, shape, content] = tensor;
  const byte_view bytes(content);
  auto* const memory = detail::result_of<tensoracle_gpu_memory*>(tensoracle_gpu_memory_create, device,
                                                                 bytes.data(), bytes.size());
  const nb::capsule owner(memory, [](void* own) noexcept {
    tensoracle_gpu_memory_destroy(static_cast<tensoracle_gpu_memory*>(own));
  });
  const std::vector<size_t> sizes(shape.begin(), shape.end());
  return {tensoracle_gpu_memory_data(memory),
          sizes.size(),
          sizes.data(),
          owner,
          nullptr,
          dtype_to_dlpack(dtype),
          nb::device::cuda::value,
          device};
}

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
  m.def("copy_to_gpu", &copy_to_gpu, "tensor"_a, "device"_a,
        nb::sig("def copy_to_gpu(tensor: tuple[str, int, Sequence[int], object], device: int) -> object"));
  m.def(
      "gpu_pause",
      [](uintptr_t stream, uint32_t microseconds) {
        detail::call(tensoracle_gpu_pause, reinterpret_cast<void*>(stream), microseconds);
      },
      "stream"_a, "microseconds"_a);
  m.def("gpu_current", &tensoracle_gpu_current);
  m.def("gpu_pop", &tensoracle_gpu_pop);
});

}  // namespace
}  // namespace tensoracle::python
