// Safetensors files. Seed it with packages/core/tests/data.
#include "weights/safetensors.hpp"

#include "abi/error.hpp"
#include "digest/crc32c.hpp"

using namespace tensoracle::core;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    for (const StoredTensor& tensor :
         parse_safetensors({reinterpret_cast<const char*>(data), size}, "the input").tensors) {
      if (bit_count(tensor.shape, tensor.dtype) != 8 * tensor.bytes.size()) __builtin_trap();
      crc32c(tensor.bytes);
    }
  } catch (const Error&) {
  }
  return 0;
}
