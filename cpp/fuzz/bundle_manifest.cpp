// bundle.json. Seed it with packages/bundle/tests/data/bundle_v1.
#include "bundle/bundle.hpp"

using namespace tensoracle::core;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    parse_manifest({reinterpret_cast<const char*>(data), size}, "the input");
  } catch (const Error& failure) {
    if (failure.status != TENSORACLE_BAD_BUNDLE) __builtin_trap();
  }
  return 0;
}
