// Judges an engine by its entry's samples.
#pragma once

#include <functional>

#include "signature/signature.hpp"
#include "store/entry.hpp"

namespace tensoracle::core {

// Takes every tensor of one run, in the signature's order and in host memory. False ends the runs.
using SampleJudge = std::function<bool(const std::vector<tensoracle_binding>& tensors, bool replayed)>;
// Runs the inputs, which are in host memory, in each way that the engine may later be run.
using SampleRunner = std::function<void(const std::vector<tensoracle_binding>& inputs, const SampleJudge&)>;

// The sample to run in place of a stored one.
using SampleChoice = std::function<Sample(Sample stored)>;

// Whether the engine reads some of its weights from a module. They are not in the key, so the stored answers
// may be those of other weights, and only the module can say what is right.
bool has_live_weights(const tensoracle_entry& entry);

// Whether the entry has samples that have not yet passed on this kind of GPU.
bool needs_sample_check(const tensoracle_entry& entry, int device);

// Throws TENSORACLE_SAMPLE_CHECK_FAILED. `failure` says where and how the answers are wrong.
[[noreturn]] void refuse_engine(const tensoracle_entry& entry, int device, const std::string& failure,
                                const char* kind = "");

// Records the verdict beside the entry. Throws TENSORACLE_SAMPLE_CHECK_FAILED, of the kind "first_sample" if
// that one is wrong.
void check_samples(const tensoracle_entry& entry, const tensoracle_signature& signature, int device,
                   const SampleChoice& choose, const SampleRunner& run);

}  // namespace tensoracle::core
