#include "store/row_matching.hpp"

#include <algorithm>
#include <cmath>

#include "compare/widen.hpp"
#include "tensor/element.hpp"

namespace tensoracle::core {
namespace {

// The share of the rows that may have no match, in units of the limit on a relative error. One always may.
constexpr double kLoneRowsPerLimit = 3;
constexpr size_t kMostSoughtRows = 1024;

// A tensor's slices along one axis.
class Rows {
 public:
  Rows(const tensoracle_binding& tensor, size_t axis) : count(static_cast<size_t>(tensor.shape[axis])) {
    for (size_t other = 0; other < static_cast<size_t>(tensor.rank); ++other) {
      if (other != axis) (other < axis ? outer_ : inner_) *= static_cast<size_t>(tensor.shape[other]);
    }
    values_.resize(outer_ * count * inner_);
    const char* const data = static_cast<const char*>(tensor.data);
    if (values_.empty()) return;
    if (is_floating(tensor.dtype)) {
      compare::widen(tensor.dtype, data, values_.size(), values_.data());
      return;
    }
    std::vector<int64_t> integers(values_.size());
    compare::widen(tensor.dtype, data, integers.size(), integers.data());
    std::copy(integers.begin(), integers.end(), values_.begin());
  }

  // Whether the relative L2 error is within `limit`. Values near zero are measured against `scale`.
  bool is_near(size_t row, const Rows& other, size_t other_row, double limit, double scale) const {
    double error = 0, size = 0;
    for (size_t element = 0; element < outer_ * inner_; ++element) {
      const double one = at(row, element), theirs = other.at(other_row, element);
      if (std::isfinite(one)) size += std::max(one * one, scale * scale);
      if (one != theirs && !(std::isnan(one) && std::isnan(theirs))) error += (one - theirs) * (one - theirs);
    }
    return error <= limit * limit * size;
  }

  // About how many of these rows `other` lacks. The search for each starts where the last one was found.
  double missing_from(const Rows& other, double limit, double scale) const {
    const size_t step = count / kMostSoughtRows + 1;
    size_t missing = 0, place = 0;
    for (size_t row = 0; row < count; row += step) {
      size_t tried = 0;
      while (tried < other.count && !is_near(row, other, (place + tried) % other.count, limit, scale))
        ++tried;
      missing += tried == other.count;
      if (tried < other.count) place = (place + tried) % other.count;
    }
    return static_cast<double>(missing * step);
  }

  const size_t count;

 private:
  double at(size_t row, size_t element) const {
    return values_[(element / inner_ * count + row) * inner_ + element % inner_];
  }

  size_t outer_ = 1, inner_ = 1;
  std::vector<double> values_;
};

}  // namespace

Json with_row_axes(Json rule, const std::vector<TensorSpec>& tensors) {
  for (const TensorSpec& tensor : tensors) {
    if (tensor.lengths.size() == 1 && rule.at("outputs").contains(tensor.name))
      rule["outputs"][tensor.name]["row_axis"] = tensor.lengths.front().first;
  }
  return rule;
}

Verdict judge_rows(const tensoracle_binding& found, const tensoracle_binding& expected, const Json& rule,
                   double margin) {
  const Json& bounds = rule.at("outputs").at(expected.name);
  const size_t axis = bounds.at("row_axis");
  Shape shape = shape_of(found);
  if (axis < shape.size()) shape[axis] = expected.shape[axis];
  const auto kind = compare::kind_of(found.dtype);
  if (axis >= shape.size() || shape != shape_of(expected) || kind == compare::Kind::unsupported ||
      compare::kind_of(expected.dtype) == compare::Kind::unsupported)
    return wrong_shape(shape_of(found), shape_of(expected));

  const Rows ours(found, axis), theirs(expected, axis);
  const double limit = margin * bounds.value("row_limit", bounds.at("limit")).get<double>();
  const double scale = bounds.at("scale");
  const double near = kind == compare::Kind::floating ? limit : 0;
  const double rows = static_cast<double>(std::max(ours.count, theirs.count));
  const double lone =
      std::max({theirs.missing_from(ours, near, scale), ours.missing_from(theirs, near, scale),
                rows - static_cast<double>(std::min(ours.count, theirs.count))});
  const double allowed = limit > 0 ? 1 + kLoneRowsPerLimit * limit * rows : 0;
  const bool passed = lone <= allowed;
  const std::string advice = rule.at("advice");
  return {passed,
          text("has ", ours.count, " rows where ", rule.at("source").get<std::string>(), " has ",
               theirs.count, ", and ", static_cast<uint64_t>(lone), " have no match; the limit is ",
               static_cast<uint64_t>(std::min(allowed, rows)),
               passed || advice.empty() ? "" : ". Try " + advice, passed ? "" : "."),
          lone / std::max(rows, 1.0), lone / std::max(allowed, 1.0)};
}

}  // namespace tensoracle::core
