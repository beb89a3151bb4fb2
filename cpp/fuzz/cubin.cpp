// Cubins, fatbins and PTX. Seed it with packages/bundle/tests/data/bundle_v1.
#include "cubin/image.hpp"

using namespace tensoracle::core;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const Blame blame{TENSORACLE_CORRUPT_CUBIN, "the input"};
  try {
    for (const Module& module : read_image({{reinterpret_cast<const char*>(data), size}, blame}).modules) {
      if (!Architecture::parse(module.architecture.name())) __builtin_trap();
    }
  } catch (const Error&) {
  }
  return 0;
}
