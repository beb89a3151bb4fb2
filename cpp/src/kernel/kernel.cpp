#include "kernel/kernel.hpp"

#include <algorithm>

#include "abi/log.hpp"
#include "cuda/device_scope.hpp"

namespace tensoracle::core {
namespace {

int capability_of(int device) {
  return 10 * cuda::device_attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
         cuda::device_attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
}

int specialisation(const Cubin& cubin) {
  int known_bits = 0;
  for (const uint64_t divisor : cubin.divisors) known_bits += __builtin_ctzll(divisor);
  return known_bits;
}

// The position of the first argument that breaks a rule, or the number of arguments.
size_t first_broken_rule(const Cubin& cubin, const uint64_t* slots) {
  size_t index = 0;
  while (index < cubin.divisors.size() && (slots[index] & (cubin.divisors[index] - 1)) == 0) ++index;
  return index;
}

void check_load(CUresult result, const char* function, const Cubin& cubin) {
  if (result == CUDA_SUCCESS) return;
  const std::string what = text("cannot load ", quote(cubin.file), ": ");
  if (const std::string advice = old_driver_advice(result, cuda::driver_version()); !advice.empty()) {
    throw Error(TENSORACLE_CUDA_ERROR, what + advice, "old_driver");
  }
  try {
    cuda::fail_call(result, function);
  } catch (const Error& failure) {
    const bool wrong_gpu = result == CUDA_ERROR_NO_BINARY_FOR_GPU;
    throw Error(wrong_gpu ? TENSORACLE_CUBIN_ARCHITECTURE : failure.status, what + failure.what(),
                failure.kind);
  }
}

// A compressed fatbin shows its parameters to the driver only.
void check_loaded_layout(CUkernel handle, const Cubin& cubin) {
  const auto parameter_of = TENSORACLE_CUDA_OPTIONAL(cuKernelGetParamInfo);
  if (!parameter_of) {
    log_warning("a driver older than CUDA 12.4 cannot check the signature of ", quote(cubin.file));
    return;
  }
  std::vector<ParameterSlot> slots;
  size_t offset = 0, size = 0;
  while (slots.size() <= kMaxParameters &&
         parameter_of(handle, slots.size(), &offset, &size) == CUDA_SUCCESS) {
    slots.push_back({offset, size});
  }
  const Image seen{cubin.format, {{{}, {{cubin.symbol, slots}}}}};
  check_declaration(cubin, seen, {TENSORACLE_CORRUPT_CUBIN, quote(cubin.file)});
}

std::string spell(const uint32_t (&extent)[3]) {
  return text("(", extent[0], ", ", extent[1], ", ", extent[2], ")");
}

// These limits are the same on every GPU that CUDA 13 supports.
void check_extents(const tensoracle_launch& how, const std::string& kernel) {
  const auto &grid = how.grid, &block = how.block;
  if (grid[0] > INT32_MAX || grid[1] > 65535 || grid[2] > 65535) {
    fail(TENSORACLE_INVALID_ARGUMENT, "the grid of kernel ", quote(kernel), " is ", spell(grid),
         "; the limit is (2147483647, 65535, 65535)");
  }
  if (block[0] - 1 >= 1024 || block[1] - 1 >= 1024 || block[2] - 1 >= 64) {
    fail(TENSORACLE_INVALID_ARGUMENT, "the block of kernel ", quote(kernel), " is ", spell(block),
         "; it must be from (1, 1, 1) to (1024, 1024, 64)");
  }
}

uint32_t check_resources(const tensoracle_launch& how, const LoadedCubin& ready) {
  const Cubin& cubin = *ready.cubin;
  if (const uint32_t threads = how.block[0] * how.block[1] * how.block[2]; threads > ready.max_threads) {
    fail(TENSORACLE_INVALID_ARGUMENT, "the block ", spell(how.block), " has ", threads, " threads; kernel ",
         quote(cubin.kernel), " allows at most ", ready.max_threads);
  }
  const uint64_t shared = std::max<uint64_t>(how.shared_memory, cubin.dynamic_shared_memory);
  if (shared > ready.max_dynamic_shared_memory) {
    fail(TENSORACLE_INVALID_ARGUMENT, "kernel ", quote(cubin.kernel), " asks for ", shared,
         " bytes of dynamic shared memory; this GPU can give it ", ready.max_dynamic_shared_memory);
  }
  return static_cast<uint32_t>(shared);
}

}  // namespace

std::string old_driver_advice(CUresult result, int driver_version) {
  const std::string too_old = text("the NVIDIA driver is too old: it supports CUDA ", driver_version / 1000,
                                   ".", driver_version % 1000 / 10);
  if (result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION) {
    return too_old +
           ", and this PTX is from a later compiler. Update the driver, or build the bundle with a cubin for "
           "this "
           "GPU or with an older NVRTC.";
  }
  const bool refused = result == CUDA_ERROR_INVALID_IMAGE || result == CUDA_ERROR_NO_BINARY_FOR_GPU ||
                       result == CUDA_ERROR_INVALID_SOURCE || result == CUDA_ERROR_INVALID_PTX;
  if (refused && driver_version < 13000) return too_old + ". Install driver 580 or later (CUDA 13).";
  if (result == CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER)
    return too_old + ", and this code needs more. Update it.";
  return "";
}

Kernel::Kernel(std::shared_ptr<const Bundle> bundle, std::string name)
    : bundle_(std::move(bundle)), name_(std::move(name)) {
  for (const Cubin& cubin : bundle_->cubins) {
    if (cubin.kernel == name_) cubins_.push_back(&cubin);
  }
  std::stable_sort(cubins_.begin(), cubins_.end(),
                   [](const Cubin* a, const Cubin* b) { return specialisation(*a) > specialisation(*b); });
}

Kernel::~Kernel() {
  if (cuda::forked()) return;
  for (const auto& entry : libraries_) {
    // At exit the driver may be gone already.
    if (entry.second) guard(nullptr, [&] { TENSORACLE_CUDA(cuLibraryUnload, entry.second); });
  }
}

std::vector<const Cubin*> Kernel::runnable_on(int capability) const {
  const auto fit = [capability](const Cubin* cubin) {
    int best = 0;
    for (const Architecture& architecture : cubin->architectures)
      best = std::max(best, architecture.fit(capability));
    return best;
  };
  std::vector<const Cubin*> chosen;
  for (const Cubin* cubin : cubins_) {
    if (fit(cubin) == 0) continue;
    const auto rival = std::find_if(chosen.begin(), chosen.end(),
                                    [&](const Cubin* other) { return other->divisors == cubin->divisors; });
    if (rival == chosen.end()) {
      chosen.push_back(cubin);
    } else if (fit(cubin) > fit(*rival)) {
      *rival = cubin;
    }
  }
  if (!chosen.empty()) return chosen;
  std::string present = ", ";
  for (const Cubin* cubin : cubins_) {
    if (present.find(", " + cubin->architecture + ", ") == std::string::npos)
      present += cubin->architecture + ", ";
  }
  throw Error(TENSORACLE_CUBIN_ARCHITECTURE,
              text("kernel ", quote(name_), " has no code for this GPU (sm", capability, "); ",
                   quote(bundle_->label), " has it for ", present.substr(2, present.size() - 4),
                   ". Build the bundle with the target sm", capability, ", or with PTX."),
              "no_image");
}

const Cubin& Kernel::first_met(const std::vector<const Cubin*>& cubins, const uint64_t* slots) const {
  for (const Cubin* cubin : cubins) {
    if (first_broken_rule(*cubin, slots) == signature().size()) return *cubin;
  }
  const Cubin& loosest = *cubins.back();
  const size_t index = first_broken_rule(loosest, slots);
  const uint64_t divisor = loosest.divisors[index];
  throw Error(TENSORACLE_INVALID_ARGUMENT,
              text("no variant of kernel ", quote(name_), " accepts these arguments: ",
                   signature()[index].pointer ? "the address of " : "", quote(signature()[index].name),
                   " must be divisible by ", divisor, ", and leaves ", slots[index] & (divisor - 1)),
              "alignment");
}

const std::vector<const Cubin*>& Kernel::runnable_on_device(int device) {
  std::vector<const Cubin*>& cubins = runnable_[device];
  if (cubins.empty()) cubins = runnable_on(capability_of(device));
  return cubins;
}

const LoadedCubin& Kernel::loaded(const Cubin& cubin, int device) {
  LoadedCubin& ready = loaded_[{&cubin, device}];
  if (ready.handle) return ready;

  CUlibrary& library = libraries_[&cubin];
  if (!library) {
    CUlibrary opened = nullptr;
    check_load(TENSORACLE_CUDA_FUNCTION(cuLibraryLoadData)(&opened, cubin.bytes.c_str(), nullptr, nullptr, 0,
                                                           nullptr, nullptr, 0),
               "cuLibraryLoadData", cubin);
    library = opened;
  }
  // Loading is lazy, so any of these calls can be the one that finds the code unusable.
  CUkernel handle = nullptr;
  CUfunction function = nullptr;
  check_load(TENSORACLE_CUDA_FUNCTION(cuLibraryGetKernel)(&handle, library, cubin.symbol.c_str()),
             "cuLibraryGetKernel", cubin);
  check_load(TENSORACLE_CUDA_FUNCTION(cuKernelGetFunction)(&function, handle), "cuKernelGetFunction", cubin);
  if (cubin.format == "fatbin") check_loaded_layout(handle, cubin);

  int threads = 0, static_shared = 0;
  TENSORACLE_CUDA(cuKernelGetAttribute, &threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, handle, device);
  TENSORACLE_CUDA(cuKernelGetAttribute, &static_shared, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle, device);
  // Opting in to all the shared memory reserves none of it, and spares launches from racing to raise the
  // limit.
  const int dynamic_shared =
      cuda::device_attribute(device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) - static_shared;
  TENSORACLE_CUDA(cuKernelSetAttribute, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic_shared,
                  handle, device);
  return ready = {&cubin, handle, static_cast<uint32_t>(threads), static_cast<uint32_t>(dynamic_shared)};
}

const Cubin& Kernel::select(const tensoracle_argument* arguments, size_t count, int capability,
                            int device) const {
  uint64_t slots[kMaxParameters];
  pack_arguments(name_, signature(), arguments, count, slots);
  return first_met(runnable_on(capability ? capability : capability_of(cuda::resolve_device(device))), slots);
}

void Kernel::pack(const tensoracle_launch& how, const tensoracle_argument* arguments, size_t count,
                  uint64_t* slots) const {
  pack_arguments(name_, signature(), arguments, count, slots);
  if (first_broken_rule(*cubins_.back(), slots) != count) first_met(cubins_, slots);
  check_extents(how, name_);
}

void Kernel::check(const tensoracle_launch& how, const tensoracle_argument* arguments, size_t count) const {
  uint64_t slots[kMaxParameters];
  pack(how, arguments, count, slots);
}

void Kernel::launch(const tensoracle_launch& how, const tensoracle_argument* arguments, size_t count) {
  uint64_t slots[kMaxParameters];
  // What no GPU would accept is refused before the driver is opened.
  pack(how, arguments, count, slots);

  const cuda::DeviceScope scope(how.device);
  std::unique_lock lock(mutex_);
  const LoadedCubin ready = loaded(first_met(runnable_on_device(scope.device()), slots), scope.device());
  lock.unlock();
  const uint32_t shared = check_resources(how, ready);
  if (how.grid[0] == 0 || how.grid[1] == 0 || how.grid[2] == 0) return;

  void* addresses[kMaxParameters];
  for (size_t index = 0; index < count; ++index) addresses[index] = &slots[index];
  TENSORACLE_CUDA(cuLaunchKernel, reinterpret_cast<CUfunction>(ready.handle), how.grid[0], how.grid[1],
                  how.grid[2], how.block[0], how.block[1], how.block[2], shared,
                  static_cast<CUstream>(how.stream), count ? addresses : nullptr, nullptr);
}

void Kernel::load(int device) {
  const cuda::DeviceScope scope(device);
  const std::lock_guard lock(mutex_);
  for (const Cubin* cubin : runnable_on_device(scope.device())) loaded(*cubin, scope.device());
}

void Kernel::with_variant(std::string_view variant, int device,
                          const std::function<void(const LoadedCubin&)>& use) {
  const cuda::DeviceScope scope(device);
  const std::lock_guard lock(mutex_);
  std::string present;
  for (const Cubin* cubin : runnable_on_device(scope.device())) {
    if (variant.empty() || cubin->variant == variant) return use(loaded(*cubin, scope.device()));
    present += (present.empty() ? "" : ", ") + quote(cubin->variant);
  }
  fail(TENSORACLE_INVALID_ARGUMENT, "kernel ", quote(name_), " has no variant ", quote(variant),
       " for this GPU; it has ", present);
}

}  // namespace tensoracle::core
