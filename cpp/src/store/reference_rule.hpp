// How an engine's output is held to its source model's own answer.
//
//   rule = {"source", "advice", "if_far_off"?, "outputs": {name: {"limit", "scale"}}}
//
// "limit" bounds the relative L2 error of a floating output, and the share of its elements that are far off.
// Of integers and booleans it bounds the share that differ. "scale" is the output's usual magnitude, so that
// one value which happens to be near zero does not fail. An output may have "row_axis" too: see
// row_matching.hpp.
// "if_far_off" is said in place of the advice for a wrong shape, or an error of several times the limit.
#pragma once

#include <string>

#include "abi/json.hpp"
#include "tensor/shape.hpp"
#include "tensoracle/c/execution.h"

namespace tensoracle::core {

// Throws unless `rule` has that form.
void validate_rule(const Json& rule);

// An entry keeps every step-th element of a large output. The step shares no factor with any axis, so the
// kept elements fall on every row and column.
inline constexpr int64_t kMostKept = 1 << 18;
int64_t thinning_step(const tensoracle_binding& output, int64_t most_kept);
std::string thinned(const tensoracle_binding& output, int64_t step);

int64_t count_nonfinite(const tensoracle_binding& output);

struct Verdict {
  bool passed = true;
  std::string words;  // to follow the output's name
  double error = 0;   // what is held against the limit
  double used = 0;    // the error, as a part of its limit
};

Verdict wrong_shape(const Shape& found, const Shape& expected);

// `expected` has the source's shape, and the thinned data. `record` is the sample's. `margin` multiplies the
// limit. The words quote a wrong element only if the tensors are `quotable`, as made-up ones are.
Verdict judge(const tensoracle_binding& found, const tensoracle_binding& expected, const Json& record,
              double margin = 1, bool quotable = true);

}  // namespace tensoracle::core
