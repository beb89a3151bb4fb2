// The JSON that callers pass: declarations and engine descriptions. It needs no seed.
#include "identity/identity.hpp"

using namespace tensoracle::core;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string source(reinterpret_cast<const char*>(data), size);
  tensoracle_signature* signature = nullptr;
  if (tensoracle_signature_create(source.c_str(), &signature, nullptr) == TENSORACLE_INTERNAL_ERROR)
    __builtin_trap();
  tensoracle_signature_destroy(signature);
  try {
    const Json identity = make_identity(parse_declaration(source.c_str()), {}, Json::object());
    if (!differences(identity, identity).empty()) __builtin_trap();
    differences(identity, parse_options(source.c_str(), "the input"));
  } catch (const Error&) {
  }
  return 0;
}
