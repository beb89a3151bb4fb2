// A plan as TensorRT serialises it, with no identity and no checksums: what trtexec and Polygraphy save.
#pragma once

#include <string_view>

#include "store/engine_file.hpp"
#include "store/layout.hpp"

namespace tensoracle::core {

// Whether a file that starts with these bytes is one.
bool is_bare_plan(std::string_view start);

// Maps the plan, under a header that is made up for it: the key is the plan's digest, the backend is the one
// that will load it, and it lists no tensors. `query` is that of tensoracle_entry_open.
EngineFile open_bare_plan(const File& file, const CacheLocation& cache, const Json& query);

}  // namespace tensoracle::core
