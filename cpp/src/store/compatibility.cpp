// Whether an engine can be loaded here, decided before TensorRT is asked.
#include <algorithm>
#include <cstdio>

#include "cuda/device.hpp"
#include "identity/identity.hpp"
#include "store/entry.hpp"
#include "tensoracle/c/backend.h"

namespace tensoracle::core {
namespace {

// TensorRT-RTX builds for Ampere and later unless it is told otherwise.
constexpr int kRtxDefaultCapability = 80;
constexpr int kHopper = 90;

std::array<int, 4> version_numbers(const std::string& version) {
  std::array<int, 4> numbers{};
  std::sscanf(version.c_str(), "%4d.%4d.%4d.%6d", &numbers[0], &numbers[1], &numbers[2], &numbers[3]);
  return numbers;
}

std::string wrong_backend(const Json& identity, const Backend& backend) {
  const std::string name = identity.at("backend").at("name"), version = identity.at("backend").at("version");
  const std::string facts = text("it was built with ", name, " ", version, ", and this process uses ",
                                 backend.name, " ", backend.version);
  if (name != backend.family())
    return facts + ". Install that backend, or choose it with TENSORACLE_BACKEND.";
  if (!identity.at("settings").value("version_compatible", false)) {
    if (!backend.can_build()) return facts + ", which loads only engines built with version_compatible.";
    return version == backend.version ? "" : facts + ". Install that version, or rebuild.";
  }
  if (identity.at("settings").value("exclude_lean_runtime", false) && version != backend.version)
    return facts + ". With exclude_lean_runtime it needs that version, full or lean. Install it, or rebuild.";
  const auto built = version_numbers(version), here = version_numbers(backend.version);
  // NVIDIA's support matrix lists the pairs of major versions one by one.
  const bool promised = (here[0] == built[0] && here >= built) || (built[0] == 10 && here[0] == 11);
  return promised ? ""
                  : facts +
                        ". A version-compatible engine needs the same or a later version of the same major "
                        "one, or TensorRT 11 if it is from 10.";
}

std::string backend_advice(const Backend& backend, int capability) {
  const bool refuses = backend.is_rtx() && version_numbers(backend.version) >= std::array{1, 7, 0, 0};
  if (!refuses || capability != kHopper) return "";
  return "TensorRT-RTX 1.7 refuses GPUs of compute capability 9.0. Install tensoracle-runtime[tensorrt], "
         "or go back to the version that runs on them: pip install tensorrt-rtx-cu13==1.6.1.120 (or -cu12).";
}

std::string wrong_gpu(const Json& target, int device) {
  const Json gpu = cuda::gpu_kind(cuda::resolve_device(device));
  const Json& capability = gpu.at("compute_capability");
  const std::string here =
      text(", and this GPU (", gpu.at("name").get<std::string>(), ") has ", dump_json(capability));
  const Json listed = target.value("compute_capabilities", Json());
  if (listed.is_array()) {
    const bool found = std::find(listed.begin(), listed.end(), capability) != listed.end();
    return found ? "" : text("it was built for the compute capabilities ", dump_json(listed), here);
  }
  if (const int least =
          target.value("min_compute_capability", listed.is_null() ? 0 : kRtxDefaultCapability)) {
    return capability >= least ? "" : text("it needs compute capability ", least, " or more", here);
  }
  Json relevant = Json::object();
  for (const auto& field : target.items()) relevant[field.key()] = gpu.value(field.key(), Json());
  const std::string changed = format_differences(differences(target, relevant));
  if (changed.empty()) return "";
  const bool shared = target.contains("multiprocessors") && target.value("name", Json()) == gpu.at("name") &&
                      target.at("multiprocessors") != gpu.at("multiprocessors");
  return text("it was built for another kind of GPU (", changed, ")",
              shared ? ". Under MPS a process may see fewer multiprocessors: build with the same "
                       "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE as you run with."
                     : "");
}

}  // namespace

std::string incompatibility(const Json& identity, const Backend& backend, int device) {
  if (std::string why = wrong_backend(identity, backend); !why.empty()) return why;
  if (const auto changed = differences(identity.at("platform"), platform_identity()); !changed.empty()) {
    return text("it was built for another platform (", format_differences(changed), ")");
  }
  return wrong_gpu(identity.at("target"), device);
}

}  // namespace tensoracle::core

tensoracle_status tensoracle_backend_advise(const char* backend, int32_t compute_capability,
                                            tensoracle_document** advice, tensoracle_error** error) {
  using namespace tensoracle::core;
  return guard(error, [&] {
    required(advice, "advice");
    const Json named = parse_options(backend, "the backend");
    const Backend loader =
        read_json(TENSORACLE_INVALID_ARGUMENT, "the backend", [&] { return parse_backend(named); });
    *advice = make_document({{"advice", backend_advice(loader, compute_capability)}});
  });
}
