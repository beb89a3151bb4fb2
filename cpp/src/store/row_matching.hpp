// The check of an output whose size depends on the data, such as a detector's boxes. Rounding can take a
// score across its threshold, or past another score. That adds, drops or moves a row, and shifts all after
// it.
#pragma once

#include "signature/signature.hpp"
#include "store/reference_rule.hpp"

namespace tensoracle::core {

// `rule`, with "row_axis" for each of its outputs that has an axis of that kind.
Json with_row_axes(Json rule, const std::vector<TensorSpec>& tensors);

// Passes if nearly every row of each tensor is in the other too, at any place. `margin` multiplies the limit,
// which is the output's "row_limit" if it has one.
Verdict judge_rows(const tensoracle_binding& found, const tensoracle_binding& expected, const Json& rule,
                   double margin);

}  // namespace tensoracle::core
