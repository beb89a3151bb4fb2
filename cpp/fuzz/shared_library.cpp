// A plugin library's exported symbols and their bytes. Seed it with any small shared library.
#include "elf/elf.hpp"
#include "tensoracle/c/digest.h"

using namespace tensoracle::core;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const Blame blame{TENSORACLE_PLUGIN_ERROR, "the input"};
  try {
    const Elf elf({{reinterpret_cast<const char*>(data), size}, blame});
    for (const ElfSymbol& symbol : elf.exports()) {
      const std::string_view bytes = elf.loaded_bytes(symbol);
      tensoracle_crc32c(0, bytes.data(), bytes.size());
    }
  } catch (const Error&) {
  }
  return 0;
}
