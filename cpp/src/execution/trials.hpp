// Runs an engine on made-up inputs, to prove something of it once and for all.
#pragma once

#include "execution/context_pool.hpp"
#include "execution/trial_inputs.hpp"

namespace tensoracle::core {

// It uses contexts and memory of its own. Create and use it with the engine's device current.
class Trials {
 public:
  Trials(std::shared_ptr<LoadedEngine> engine, std::shared_ptr<const tensoracle_signature> tensors);

  // The outputs, in the signature's order.
  std::vector<HostTensor> run(const std::vector<HostTensor>& given);

  // How `found` differs from `expected`, which `source` gave, by more than the engine's rounding can. Empty
  // if it does not. A run at the same shape, `exact`, rounds in the same way.
  std::string difference(const HostTensor& found, const HostTensor& expected, const TensorSpec& output,
                         const char* source, bool exact = false) const;

  const tensoracle_signature& signature;
  const TrialInputs inputs;

 private:
  ContextPool pool_;
  std::map<int, std::unique_ptr<Context>> by_profile_;
  Json limits_;
};

// What `prove` gives: why `claim` does not hold, or "" if it does. It is called only if no process has stored
// the verdict beside the entry.
std::string proof_of(const std::string& claim, const std::shared_ptr<LoadedEngine>& engine,
                     const std::shared_ptr<const tensoracle_signature>& signature,
                     const std::function<std::string(Trials&)>& prove);

}  // namespace tensoracle::core
