#pragma once

#include <optional>

#include "binding.hpp"
#include "tensoracle/c/store.h"

namespace tensoracle::python {

struct held_entry {
  detail::owned<tensoracle_entry, tensoracle_entry_destroy> handle;
};

// Copies a blob, and destroys it.
inline std::optional<nb::bytes> take_blob(tensoracle_blob* raw) {
  const detail::owned<tensoracle_blob, tensoracle_blob_destroy> blob(raw);
  if (!blob) return std::nullopt;
  return nb::bytes(tensoracle_blob_data(raw), tensoracle_blob_size(raw));
}

}  // namespace tensoracle::python
