#include "store/build_notes.hpp"

#include <algorithm>
#include <cstdlib>

namespace tensoracle::core {

// An engine tells these only once it is loaded, and TensorRT-RTX builds where it cannot load.
Json read_build_notes(Json notes) {
  if (notes.value("log", Json()).is_array()) {
    // A program's plans take turns in one block of activation memory.
    uint64_t activations = 0, weights = 0;
    for (const Json& log : notes.at("log")) {
      const Json own = read_build_notes({{"log", log}});
      activations = std::max(activations, own.value("activation_bytes", uint64_t{0}));
      weights += own.value("weight_bytes", uint64_t{0});
    }
    notes.update({{"log", ""}, {"activation_bytes", activations}, {"weight_bytes", weights}});
  }
  const std::string log = notes.value("log", "");
  notes.erase("log");
  for (const auto& [field, words] :
       {std::pair<const char*, std::string_view>{"activation_bytes", "Total Activation Memory: "},
        {"weight_bytes", "Total Weights Memory: "}}) {
    // Each profile has a line.
    for (size_t at = log.find(words); at != log.npos; at = log.find(words, at + 1)) {
      const uint64_t bytes = std::strtoull(log.c_str() + at + words.size(), nullptr, 10);
      notes[field] = std::max(bytes, notes.value(field, uint64_t{0}));
    }
  }
  return notes;
}

}  // namespace tensoracle::core
