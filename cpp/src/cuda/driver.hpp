// The CUDA driver, opened at run time.
#pragma once

#include <cuda.h>

namespace tensoracle::core::cuda {

// Opens and initialises the driver if need be. Throws TENSORACLE_NO_GPU, or TENSORACLE_BAD_STATE after a
// fork.
void initialize();

// True in a child that was forked after the driver had been initialised. No driver call may be made there.
bool forked() noexcept;

// The calling thread's current device, or 0. It does not initialise the driver.
int current_device();

// A driver function. One that the driver lacks is an error which says that the driver is too old.
void* symbol(const char* name);

// A driver function, or null. Use it for one that is newer than CUDA 12.0.
void* optional_symbol(const char* name);

[[noreturn]] void fail_call(CUresult result, const char* function);

inline void check(CUresult result, const char* function) {
  if (result != CUDA_SUCCESS) fail_call(result, function);
}

}  // namespace tensoracle::core::cuda

// cuda.h renames functions with macros (cuMemAlloc to cuMemAlloc_v2); the extra level looks up the renamed
// symbol.
#define TENSORACLE_CUDA_SPELLING(function) #function

// A pointer to a driver function, looked up once, for callers that handle its result themselves.
#define TENSORACLE_CUDA_FUNCTION(function)                                     \
  ([] {                                                                        \
    static const auto pointer = reinterpret_cast<decltype(&function)>(         \
        ::tensoracle::core::cuda::symbol(TENSORACLE_CUDA_SPELLING(function))); \
    return pointer;                                                            \
  }())

// The same, or null if the driver lacks it.
#define TENSORACLE_CUDA_OPTIONAL(function)                                              \
  ([] {                                                                                 \
    static const auto pointer = reinterpret_cast<decltype(&function)>(                  \
        ::tensoracle::core::cuda::optional_symbol(TENSORACLE_CUDA_SPELLING(function))); \
    return pointer;                                                                     \
  }())

// Calls a driver function and throws its failure.
#define TENSORACLE_CUDA(function, ...) \
  ::tensoracle::core::cuda::check(TENSORACLE_CUDA_FUNCTION(function)(__VA_ARGS__), #function)
