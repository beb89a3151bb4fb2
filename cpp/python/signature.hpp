#pragma once

#include "binding.hpp"
#include "tensoracle/c/execution.h"

namespace tensoracle::python {

struct held_signature {
  explicit held_signature(const char* description)
      : handle(detail::result_of<tensoracle_signature*>(tensoracle_signature_create, description),
               tensoracle_signature_destroy) {}

  size_t find(const char* name) const {
    return detail::result_of<size_t>(tensoracle_signature_find, handle.get(), name);
  }

  std::shared_ptr<tensoracle_signature> handle;
};

}  // namespace tensoracle::python
