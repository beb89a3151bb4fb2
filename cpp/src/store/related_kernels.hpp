// TensorRT-RTX's kernels do not depend on the weights' values, so entries with one structural key share them.
#pragma once

#include "store/entry.hpp"

namespace tensoracle::core {

// For the header of an entry's kernels on `device`: what other entries can find them by.
Json kernel_facts(const tensoracle_entry& entry, int device);

// The most kernels that any entry of the same structure has saved for `device`, in the cache or its layers.
std::optional<EngineFile> find_related_kernels(const tensoracle_entry& entry, int device);

}  // namespace tensoracle::core
