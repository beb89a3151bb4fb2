#include "execution/padding_proof.hpp"

#include <algorithm>
#include <set>

#include "execution/trials.hpp"
#include "tensor/element.hpp"

namespace tensoracle::core {
namespace {

using Extents = std::vector<Shape>;

// Filling that is most of the tensor shows most clearly.
constexpr int64_t kLeastGrowth = 4;

void set_size(Extents& extents, const VaryingAxis& axis, int64_t size) {
  for (const auto* places : {&axis.given, &axis.kept}) {
    for (const AxisOf& place : *places) extents[place.tensor][place.axis] = size;
  }
}

// A short size and a long one. The short one is 2 rather than 1, so that 1 is a valid length and index.
std::pair<int64_t, int64_t> short_and_long(const VaryingAxis& axis) {
  std::set<int64_t> sizes;
  for (const VaryingAxis::Bounds& bounds : axis.bounds) {
    const int64_t least = bounds.min < 2 && bounds.max > 2 ? 2 : std::max<int64_t>(bounds.min, 1);
    sizes.insert({least, std::max(least, bounds.opt), std::max(least, bounds.max)});
  }
  if (sizes.size() > 2 && *sizes.begin() == 1 && sizes.count(2)) sizes.erase(1);
  const auto longer = sizes.lower_bound(kLeastGrowth * *sizes.begin());
  return {*sizes.begin(), longer == sizes.end() ? *sizes.rbegin() : *longer};
}

bool is_accepted(const tensoracle_signature& signature, const Extents& extents) {
  for (size_t profile = 0; profile < signature.profiles.size(); ++profile) {
    if (signature.holds(static_cast<int>(profile), extents)) return true;
  }
  return false;
}

class PaddingTrial {
 public:
  PaddingTrial(Trials& trials, const std::vector<VaryingAxis>& axes, const std::vector<uint64_t>& fillings)
      : trials_(trials), signature_(trials.signature), axes_(axes), fillings_(fillings) {}

  // What goes wrong when `padded`, some of the axes, are filled. Empty if nothing does.
  std::string failure(const std::vector<VaryingAxis>& padded) {
    const auto shapes = choose_shapes(padded);
    if (!shapes) return "no profile takes both a short input and a padded one, so that could not be tried.";
    for (const Magnitude magnitude : {Magnitude::usual, Magnitude::quiet}) {
      std::vector<HostTensor> inputs = trials_.inputs.make(shapes->first, magnitude, 0);
      const std::string why = compare(inputs, shapes->second);
      if (why.empty()) continue;
      // A length or an index may have pointed past the short input. And a near tie can fall either way.
      inputs = trials_.inputs.make(shapes->first, magnitude, 1);
      const bool had_lengths = shorten_lengths(inputs);
      if (!(had_lengths || failed_in_integers_) || !compare(inputs, shapes->second).empty()) return why;
    }
    return "";
  }

 private:
  std::optional<std::pair<Extents, Extents>> choose_shapes(const std::vector<VaryingAxis>& padded) const {
    for (size_t profile = 0; profile < signature_.profiles.size(); ++profile) {
      Extents shorter = extents_at(signature_, profile, &ShapeRange::opt), longer = shorter;
      for (const VaryingAxis& axis : padded) {
        set_size(shorter, axis, short_and_long(axis).first);
        set_size(longer, axis, short_and_long(axis).second);
      }
      if (is_accepted(signature_, shorter) && is_accepted(signature_, longer)) return {{shorter, longer}};
    }
    return {};
  }

  // Sets to 1 each integer input that lacks a padded axis, other than the rows. Says whether there was one.
  bool shorten_lengths(std::vector<HostTensor>& inputs) const {
    bool any = false;
    for (size_t index = 0; index < inputs.size(); ++index) {
      const TensorSpec& input = signature_.tensors[index];
      const auto lacks = [&](const VaryingAxis& axis) {
        return std::none_of(axis.given.begin(), axis.given.end(),
                            [&](const AxisOf& place) { return place.tensor == index; });
      };
      if (is_floating(input.dtype) || input.state || input.shape_tensor ||
          std::none_of(axes_.begin(), axes_.end(), lacks))
        continue;
      inputs[index] = drawn_from({1}, input.dtype, inputs[index].shape, 0);
      any = true;
    }
    return any;
  }

  std::string compare(std::vector<HostTensor> inputs, const Extents& longer) {
    const std::vector<HostTensor> expected = trials_.run(inputs);
    for (size_t index = 0; index < inputs.size(); ++index) {
      if (!signature_.tensors[index].shape_tensor)
        inputs[index] = inputs[index].resized(longer[index], fillings_[index]);
    }
    const std::vector<HostTensor> found = trials_.run(inputs);
    for (size_t index = 0; index < found.size(); ++index) {
      const TensorSpec& output = signature_.tensors[inputs.size() + index];
      // A KV cache may hold the filling past its position, where nothing reads it.
      if ((output.state && !output.aliases.empty()) || tensoracle_dtype_bits(output.dtype) < 8) continue;
      const std::string why = trials_.difference(found[index].resized(expected[index].shape), expected[index],
                                                 output, "the answer without it");
      failed_in_integers_ = !is_floating(output.dtype);
      if (!why.empty()) return why;
    }
    return "";
  }

  Trials& trials_;
  const tensoracle_signature& signature_;
  const std::vector<VaryingAxis>& axes_;
  const std::vector<uint64_t>& fillings_;
  bool failed_in_integers_ = false;
};

std::string describe_axes(const tensoracle_signature& signature, const std::vector<VaryingAxis>& axes) {
  std::string words;
  for (const VaryingAxis& axis : axes) {
    const AxisOf& place = axis.given.front();
    words += text(words.empty() ? "" : " and ", "axis ", place.axis, " of ",
                  quote(shown_name(signature.tensors, signature.tensors[place.tensor])));
  }
  return words;
}

}  // namespace

void require_harmless_padding(const std::shared_ptr<LoadedEngine>& engine,
                              const std::shared_ptr<const tensoracle_signature>& signature,
                              const std::vector<VaryingAxis>& axes, const std::vector<uint64_t>& fillings) {
  if (axes.empty()) return;
  Json question = {describe_axes(*signature, axes), fillings};
  for (const TensorSpec& tensor : signature->tensors) question.push_back(tensor.state);
  const std::string failure = proof_of(claim_of("pad", question), engine, signature, [&](Trials& trials) {
    PaddingTrial trial(trials, axes, fillings);
    const std::string together = trial.failure(axes);
    if (together.empty()) return together;
    for (size_t index = 0; axes.size() > 1 && index < axes.size(); ++index) {
      const std::string alone = trial.failure({axes[index]});
      if (!alone.empty()) return text(describe_axes(*signature, {axes[index]}), ", ", alone);
    }
    return text(describe_axes(*signature, axes), ", ", together);
  });
  if (failure.empty()) return;
  throw Error(TENSORACLE_INVALID_ARGUMENT,
              text("pad would change the answers of engine ", quote(engine->entry->name()),
                   ": with filling along ", failure,
                   " Give the model a mask, and pad that with the value that hides a position; or leave that "
                   "axis unpadded."),
              "padding_reaches_answer");
}

}  // namespace tensoracle::core
