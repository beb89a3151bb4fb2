#pragma once

#include <optional>

#include "binding.hpp"
#include "tensoracle/c/store.h"

namespace tensoracle::python {

struct held_entry {
  detail::owned<tensoracle_entry, tensoracle_entry_destroy> handle;
};

}  // namespace tensoracle::python
