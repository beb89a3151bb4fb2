#include "execution/rows_proof.hpp"

#include <algorithm>

#include "execution/trials.hpp"
#include "signature/varying_axes.hpp"

namespace tensoracle::core {
namespace {

// `count` copies of one row.
HostTensor copies_of_row(const HostTensor& tensor, int64_t row, int64_t count) {
  Shape shape = tensor.shape;
  shape.at(0) = count;
  return tensor.gathered(shape, [&](size_t axis, int64_t index) { return axis ? index : row; });
}

class RowsTrial {
 public:
  RowsTrial(Trials& trials, const std::vector<size_t>& batched) : trials_(trials), batched_(batched) {}

  std::string failure() {
    // The first profile that takes several rows, at its usual sizes.
    const std::vector<Profile>& profiles = trials_.signature.profiles;
    const std::string& name = trials_.signature.tensors[batched_.front()].name;
    const auto home = std::find_if(profiles.begin(), profiles.end(),
                                   [&](const Profile& profile) { return profile.at(name).max.at(0) > 1; });
    if (home == profiles.end()) return "";
    const ShapeRange& range = home->at(name);
    const int64_t rows = range.opt[0] > 1 ? range.opt[0] : std::min<int64_t>(range.max[0], 4);
    std::vector<Shape> extents =
        extents_at(trials_.signature, static_cast<size_t>(home - profiles.begin()), &ShapeRange::opt);
    for (const size_t index : batched_) extents[index][0] = rows;

    inputs_ = trials_.inputs.make(extents, Magnitude::usual, 0);
    outputs_ = trials_.run(inputs_);
    for (const int64_t row : {int64_t{0}, rows - 1}) {
      const std::string why = among_other_rows(trials_.inputs.make(extents, Magnitude::loud, 1), row);
      if (!why.empty()) return "when the other rows change, a row's " + why;
    }
    // Rounding differs between shapes, and a near tie can fall either way. So both rows must show it.
    const int64_t fewest = std::max<int64_t>(range.min[0], 1);
    const std::string why = alone(rows - 1, fewest);
    return why.empty() || alone(std::max<int64_t>(rows - 2, 1), fewest).empty() ? ""
                                                                                : "run alone, a row's " + why;
  }

 private:
  std::string among_other_rows(const std::vector<HostTensor>& others, int64_t row) {
    std::vector<HostTensor> inputs = inputs_;
    for (const size_t index : batched_) {
      const size_t size = inputs[index].bytes.size() / static_cast<size_t>(inputs[index].shape[0]);
      const size_t start = static_cast<size_t>(row) * size;
      inputs[index] = others[index];
      inputs[index].bytes.replace(start, size, inputs_[index].bytes, start, size);
    }
    return compare(trials_.run(inputs), row, row, true);
  }

  std::string alone(int64_t row, int64_t count) {
    std::vector<HostTensor> inputs = inputs_;
    for (const size_t index : batched_) inputs[index] = copies_of_row(inputs[index], row, count);
    return compare(trials_.run(inputs), 0, row, false);
  }

  std::string compare(const std::vector<HostTensor>& found, int64_t found_row, int64_t row,
                      bool exact) const {
    for (size_t index = 0; index < found.size(); ++index) {
      const TensorSpec& output = trials_.signature.tensors[inputs_.size() + index];
      if (output.shape.empty()) return text("output ", quote(output.name), " is one number for all rows.");
      const std::string why = trials_.difference(copies_of_row(found[index], found_row, 1),
                                                 copies_of_row(outputs_[index], row, 1), output,
                                                 "its answer in the batch", exact);
      if (!why.empty()) return why;
    }
    return "";
  }

  Trials& trials_;
  const std::vector<size_t>& batched_;
  std::vector<HostTensor> inputs_, outputs_;
};

}  // namespace

std::string how_rows_mix(const std::shared_ptr<LoadedEngine>& engine,
                         const std::shared_ptr<const tensoracle_signature>& signature,
                         const std::vector<size_t>& batched) {
  Json first_axes = Json::object();
  for (const size_t index : batched) {
    if (index >= signature->input_count || signature->tensors[index].shape.empty() ||
        signature->tensors[index].shape_tensor)
      fail(TENSORACLE_INVALID_ARGUMENT, "input ", quote(signature->tensors[index].name), " has no rows");
    first_axes[signature->tensors[index].name] = 0;
  }
  if (batched.empty()) fail(TENSORACLE_INVALID_ARGUMENT, "name at least one input that has rows");
  for (const TensorSpec& tensor : signature->tensors) {
    if (!tensor.lengths.empty())
      return text("the size of output ", quote(tensor.name), " depends on the data.");
  }
  const bool is_every_input = batched.size() == signature->input_count;
  const std::string claim = is_every_input ? "rows" : claim_of("rows", first_axes);
  for (size_t index = signature->input_count; index < signature->tensors.size(); ++index)
    first_axes[signature->tensors[index].name] = 0;

  const Json noted = engine->entry->file.header().value("/build/notes/rows"_json_pointer, Json::object());
  if (std::count(noted.begin(), noted.end(), first_axes)) return "";
  const Json mixed =
      engine->entry->file.header().value("/build/notes/mixed_rows"_json_pointer, Json::array());
  if (std::count(mixed.begin(), mixed.end(), Json::array({signature->tensors[batched.front()].name, 0})))
    return "the model gives a row another answer when it is run without the others.";
  return proof_of(claim, engine, signature,
                  [&](Trials& trials) { return RowsTrial(trials, batched).failure(); });
}

}  // namespace tensoracle::core
