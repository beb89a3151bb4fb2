// A program as a backend of its own, so that an execution runs it as it runs a plan.
#pragma once

#include "store/entry.hpp"
#include "tensoracle/c/backend.h"

namespace tensoracle::core {

// A table over `plans`, whose `release` it takes over unless it throws. Its callbacks may throw, so only the
// core may call them. `device` is as tensoracle_engine_create takes it.
tensoracle_backend program_backend(const tensoracle_entry& entry, int device,
                                   const tensoracle_backend& plans);

}  // namespace tensoracle::core
