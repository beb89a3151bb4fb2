#pragma once

#include "exit_gate.hpp"
#include "tensoracle/c/engine.h"

namespace tensoracle::python {

struct held_engine {
  ~held_engine() { destroy_with_backend(handle); }
  detail::owned<tensoracle_engine, tensoracle_engine_destroy> handle;
  int device = 0;
};

struct held_activations {
  ~held_activations() { destroy_with_backend(handle); }
  detail::owned<tensoracle_activations, tensoracle_activations_destroy> handle;
};

}  // namespace tensoracle::python
