#pragma once

#include "engine.hpp"
#include "entry.hpp"

namespace tensoracle::python {

// `answer(query)` gives None, or the tensors and the rule that Request.add_reference takes. It may be None.
void set_source(const held_engine& engine, const held_entry& entry, nb::handle answer);

// An empty `failure` is a pass.
void record_example(const held_engine& engine, const std::string& failure);

}  // namespace tensoracle::python
