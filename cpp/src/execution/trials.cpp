#include "execution/trials.hpp"

#include "execution/checked_context.hpp"
#include "store/reference_rule.hpp"

namespace tensoracle::core {
namespace {

// For an engine with no references, whose precision is not known: two shapes of a deep bfloat16 network can
// differ by half of it.
constexpr double kLimitWithoutReference = 0.05;
// At one shape, only sums whose order varies from run to run can differ.
constexpr double kExactLimit = 1e-3;

ContextPool own_pool(std::shared_ptr<LoadedEngine> engine,
                     std::shared_ptr<const tensoracle_signature> tensors) {
  const ContextPolicy policy =
      plan_contexts(TENSORACLE_SPECIALIZE_NEVER, engine->backend->compiles_kernels(), tensors->ranged());
  const Activations memory(engine->device, engine->activation_bytes);
  return {std::move(engine), std::move(tensors), memory, policy};
}

}  // namespace

Trials::Trials(std::shared_ptr<LoadedEngine> engine, std::shared_ptr<const tensoracle_signature> tensors)
    : signature(*tensors), inputs(*engine->entry, signature), pool_(own_pool(engine, std::move(tensors))) {
  for (const Json& sample : engine->entry->file.header().value("samples", Json::array())) {
    if (limits_.is_null() && sample.contains("rule")) limits_ = sample.at("rule").at("outputs");
  }
}

std::vector<HostTensor> Trials::run(const std::vector<HostTensor>& given) {
  std::vector<tensoracle_binding> bindings;
  std::vector<Shape> extents;
  for (const HostTensor& input : given) {
    const TensorSpec& spec = signature.tensors[bindings.size()];
    bindings.push_back(input.binding(spec.name.c_str()));
    extents.push_back(spec.shape_tensor ? values_of(bindings.back(), spec) : input.shape);
  }
  const int profile = signature.select_profile(extents);
  std::unique_ptr<Context>& context = by_profile_[profile];
  if (!context) context = pool_.take(pool_.policy.general, profile);
  const Layout layout(signature, extents, profile, context->set_shapes(extents));
  const HostRun done = run_from_host(pool_, *context, layout, bindings);
  std::vector<HostTensor> outputs;
  for (size_t index = given.size(); index < done.tensors.size(); ++index)
    outputs.push_back(HostTensor::copy_of(done.tensors[index]));
  return outputs;
}

std::string Trials::difference(const HostTensor& found, const HostTensor& expected, const TensorSpec& output,
                               const char* source, bool exact) const {
  Json bounds = limits_.contains(output.name) ? limits_.at(output.name)
                                              : Json{{"limit", kLimitWithoutReference}, {"scale", 0}};
  bounds.erase("row_axis");
  if (exact) bounds = {{"limit", kExactLimit}, {"scale", 0}};
  const Json record = {{"rule", {{"source", source}, {"advice", ""}, {"outputs", {{output.name, bounds}}}}},
                       {"tensors", {{output.name, Json::object()}}}};
  const char* const name = output.name.c_str();
  const Verdict verdict = judge(found.binding(name), expected.binding(name), record, 1, false);
  return verdict.passed ? "" : text("output ", quote(output.name), " ", verdict.words);
}

std::string proof_of(const std::string& claim, const std::shared_ptr<LoadedEngine>& engine,
                     const std::shared_ptr<const tensoracle_signature>& signature,
                     const std::function<std::string(Trials&)>& prove) {
  {
    const std::lock_guard lock(engine->proofs_mutex);
    if (!engine->proofs.count(claim))
      engine->proofs.merge(Verdicts::read(*engine->entry, engine->device).proofs);
    if (const auto known = engine->proofs.find(claim); known != engine->proofs.end()) return known->second;
  }
  const std::string failure =
      read_json(TENSORACLE_CORRUPT_ENGINE, "the header of " + quote(engine->entry->path), [&] {
        Trials trials(engine, signature);
        return prove(trials);
      });
  Verdicts::update(*engine->entry, engine->device, [&](Verdicts& all) { all.proofs[claim] = failure; });
  const std::lock_guard lock(engine->proofs_mutex);
  return engine->proofs[claim] = failure;
}

}  // namespace tensoracle::core
