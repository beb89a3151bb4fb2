// How an engine's output is held to its source model's own answer.
//
//   rule = {"source", "advice", "outputs": {name: {"limit", "scale"}}}
//
// "limit" bounds the relative L2 error of a floating output, and the share of its elements that are far off.
// Of integers and booleans it bounds the share that differ. "scale" is the output's usual magnitude, so that
// one value which happens to be near zero does not fail.
#pragma once

#include <string>

#include "abi/json.hpp"
#include "tensoracle/c/execution.h"

namespace tensoracle::core {

// Throws unless `rule` has that form.
void validate_rule(const Json& rule);

// An entry keeps every step-th element of a large output. The step shares no factor with any axis, so the
// kept elements fall on every row and column.
int64_t thinning_step(const tensoracle_binding& output);
std::string thinned(const tensoracle_binding& output, int64_t step);

int64_t count_nonfinite(const tensoracle_binding& output);

struct Verdict {
  bool passed = true;
  std::string words;  // to follow the output's name
  double used = 0;    // the error, as a part of its limit
};

// `expected` has the shape of `found`, and the thinned data. `record` is the sample's.
Verdict judge(const tensoracle_binding& found, const tensoracle_binding& expected, const Json& record);

}  // namespace tensoracle::core
