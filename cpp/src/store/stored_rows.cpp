#include "store/stored_rows.hpp"

#include <numeric>

#include "abi/error.hpp"
#include "tensor/host_tensor.hpp"

namespace tensoracle::core {
namespace {

// A tensor seen as (outer, rows, inner).
struct RowView {
  RowView(const Shape& shape, size_t axis) : rows(shape.at(axis)) {
    const auto at = shape.begin() + static_cast<ptrdiff_t>(axis);
    outer = std::accumulate(shape.begin(), at, int64_t{1}, std::multiplies<>());
    inner = std::accumulate(at + 1, shape.end(), int64_t{1}, std::multiplies<>());
  }
  int64_t outer, rows, inner;
};

size_t element_size(const tensoracle_binding& tensor) { return bit_count({}, tensor.dtype).value_or(0) / 8; }

// The sample's number of rows, if its inputs differ from `extents` along `axes` at most. Otherwise 0.
int64_t usable_rows(const Json& record, const Json& axes, const tensoracle_signature& signature,
                    const std::vector<Shape>& extents) {
  int64_t rows = axes.empty() ? 1 : 0, wanted = -1;
  for (size_t index = 0; index < signature.input_count; ++index) {
    const TensorSpec& input = signature.tensors[index];
    if (input.shape_tensor) continue;
    Shape shape = record.at("tensors").at(input.name).at("shape");
    if (axes.contains(input.name)) {
      const size_t axis = axes.at(input.name);
      const int64_t size = extents[index].at(axis);
      if (wanted >= 0 && size != wanted) return 0;
      wanted = size;
      rows = std::exchange(shape.at(axis), size);
    }
    if (shape != extents[index]) return 0;
  }
  return rows;
}

}  // namespace

std::optional<StoredRows> StoredRows::find(const EngineFile& file, const tensoracle_signature& signature,
                                           const std::vector<Shape>& extents, int64_t offset) {
  const Json& header = file.header();
  const Json samples = header.value("samples", Json::array());
  std::vector<Json> choices = {Json::object()};
  for (const Json& axes : header.value("/build/notes/rows"_json_pointer, Json::object()))
    choices.push_back(axes);
  for (const Json& axes : choices) {
    // The fewest rows above one: they differ from each other, and the most of each is kept.
    std::optional<std::pair<int64_t, size_t>> best;
    for (size_t index = 0; index < samples.size(); ++index) {
      const int64_t rows =
          samples[index].contains("rule") ? usable_rows(samples[index], axes, signature, extents) : 0;
      const std::pair rank{rows == 1 ? INT64_MAX : rows, index};
      if (rows > 0 && (!best || rank < *best)) best = rank;
    }
    if (!best) continue;
    StoredRows found(Sample::read(file, best->second), axes, signature, extents, offset);
    // A shape tensor's values must be the stored ones too.
    if (found.repeated_.extents(signature) == extents) return found;
  }
  return {};
}

StoredRows::StoredRows(Sample stored, Json axes, const tensoracle_signature& signature,
                       const std::vector<Shape>& extents, int64_t offset)
    : stored_(std::move(stored)),
      repeated_(stored_),
      axes_(std::move(axes)),
      signature_(&signature),
      offset_(offset) {
  for (size_t index = 0; index < signature.input_count; ++index) {
    const std::string& name = signature.tensors[index].name;
    if (!axes_.contains(name) || signature.tensors[index].shape_tensor) continue;
    const HostTensor input = HostTensor::copy_of(stored_.tensor(name));
    const size_t rows_axis = axes_.at(name);
    rows_ = extents[index].at(rows_axis);
    const auto source = [&](size_t axis, int64_t place) {
      return axis == rows_axis ? (place + offset_) % input.shape[axis] : place;
    };
    repeated_.contents[name] = input.gathered(extents[index], source).bytes;
    repeated_.record["tensors"][name]["shape"] = extents[index];
  }
}

Verdict StoredRows::judge(const tensoracle_binding& found, double margin) const {
  const std::string name = found.name;
  if (!stored_.record.at("tensors").contains(name)) return {};
  const tensoracle_binding stored = stored_.tensor(name);
  if (!axes_.contains(name)) return core::judge(found, stored, stored_.record, margin);

  const size_t axis = axes_.at(name);
  Shape expected_shape = shape_of(stored);
  expected_shape.at(axis) = rows_;
  if (shape_of(found) != expected_shape) return wrong_shape(shape_of(found), expected_shape);

  // The entry keeps every step-th element. Each is paired with its place in every repetition of its row.
  const RowView view(shape_of(stored), axis);
  const int64_t step = stored_.record.at("tensors").at(name).value("step", int64_t{1});
  const size_t found_size = element_size(found), stored_size = element_size(stored);
  std::string candidates, references;
  int64_t pairs = 0;
  for (int64_t index = 0; index < view.outer * view.rows * view.inner; index += step) {
    const int64_t outer = index / view.inner / view.rows, stored_row = index / view.inner % view.rows;
    const int64_t first = (stored_row + view.rows - offset_ % view.rows) % view.rows;
    for (int64_t row = first; row < rows_; row += view.rows, ++pairs) {
      const auto place = static_cast<size_t>((outer * rows_ + row) * view.inner + index % view.inner);
      candidates.append(static_cast<const char*>(found.data) + place * found_size, found_size);
      references.append(stored_.contents.at(name), static_cast<size_t>(index / step) * stored_size,
                        stored_size);
    }
  }
  const auto as_list = [&](tensoracle_binding tensor, std::string& bytes) {
    tensor.rank = 1;
    tensor.shape[0] = pairs;
    tensor.data = bytes.data();
    return tensor;
  };
  const Json whole = {{"rule", stored_.record.at("rule")}, {"tensors", {{name, Json::object()}}}};
  return core::judge(as_list(found, candidates), as_list(stored, references), whole, margin);
}

}  // namespace tensoracle::core
