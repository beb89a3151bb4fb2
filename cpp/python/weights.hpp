#pragma once

#include "binding.hpp"
#include "tensoracle/weights.hpp"

namespace tensoracle::python {

// Weights and whatever keeps them mapped.
struct held_weights {
  weights_view view;
  std::shared_ptr<const void> owner;
};

}  // namespace tensoracle::python
