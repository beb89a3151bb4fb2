#pragma once

#include <cstddef>
#include <functional>

namespace tensoracle::core {

// The cores that this process may run on.
unsigned available_cores();

// Calls `task(index)` for each index below `count`, on up to `threads` threads (0: one for each core), the
// caller's included. The threads end with the call, so a later fork inherits none. The first exception is
// rethrown.
void parallel_for(size_t count, unsigned threads, const std::function<void(size_t)>& task);

}  // namespace tensoracle::core
