#include "cuda/driver.hpp"

#include <atomic>
#include <string>

#include "abi/error.hpp"
#include "platform/process.hpp"

namespace tensoracle::core::cuda {
namespace {

constexpr const char* kLibrary = "libcuda.so.1";
std::atomic<bool> in_forked_child{false};

std::string explain(void* library, CUresult result) {
  const char* name = "unknown error";
  const char* meaning = "no description";
  const char* found = nullptr;
  using Describe = decltype(&cuGetErrorName);
  if (reinterpret_cast<Describe>(find_symbol(library, "cuGetErrorName"))(result, &found) == CUDA_SUCCESS)
    name = found;
  if (reinterpret_cast<Describe>(find_symbol(library, "cuGetErrorString"))(result, &found) == CUDA_SUCCESS) {
    meaning = found;
  }
  return text(meaning, " (", name, ", ", static_cast<int>(result), ")");
}

struct Driver {
  Driver() {
    library = open_library(kLibrary, problem);
    if (!library) {
      problem = "no NVIDIA driver was found (" + problem + ")";
      return;
    }
    // Registered first, so that a child forked during cuInit does not wait for a thread that it lacks.
    on_fork_in_child([] { in_forked_child = true; });
    result = reinterpret_cast<decltype(&cuInit)>(find_symbol(library, "cuInit"))(0);
    if (result != CUDA_SUCCESS) problem = "the NVIDIA driver did not start: " + explain(library, result);
  }

  void* library = nullptr;
  CUresult result = CUDA_SUCCESS;
  std::string problem;
};

[[noreturn]] void fail_forked() {
  throw Error(
      TENSORACLE_BAD_STATE,
      "CUDA was initialised before this process was forked, and cannot be used in the child. Open engines "
      "after the fork, or start workers with the 'spawn' or 'forkserver' method.",
      "forked");
}

const Driver& driver() {
  if (in_forked_child) fail_forked();
  static const Driver opened;
  // cuInit answers this in the child of a process in which another library had initialised CUDA.
  if (opened.result == CUDA_ERROR_NOT_INITIALIZED) fail_forked();
  if (!opened.problem.empty()) throw Error(TENSORACLE_NO_GPU, opened.problem);
  return opened;
}

}  // namespace

void initialize() { driver(); }

bool forked() noexcept { return in_forked_child.load(std::memory_order_relaxed); }

int current_device() {
  std::string problem;
  void* library = forked() ? nullptr : open_library(kLibrary, problem);
  const auto query =
      library ? reinterpret_cast<CUresult (*)(CUdevice*)>(find_symbol(library, "cuCtxGetDevice")) : nullptr;
  CUdevice device = 0;
  return query && query(&device) == CUDA_SUCCESS ? device : 0;
}

void* optional_symbol(const char* name) { return find_symbol(driver().library, name); }

void* symbol(const char* name) {
  if (void* function = optional_symbol(name)) return function;
  throw Error(
      TENSORACLE_CUDA_ERROR,
      text("the NVIDIA driver is too old: it has no ", name, ". Install driver 535 or later (CUDA 12)."),
      "old_driver");
}

void fail_call(CUresult result, const char* function) {
  throw Error(TENSORACLE_CUDA_ERROR, text(function, " failed: ", explain(driver().library, result)),
              result == CUDA_ERROR_OUT_OF_MEMORY ? "out_of_memory" : "");
}

}  // namespace tensoracle::core::cuda
