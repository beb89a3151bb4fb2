// Engine files. Seed it with packages/core/tests/data.
#include "store/engine_file.hpp"

#include <cstring>

#include "digest/crc32c.hpp"

using namespace tensoracle::core;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  std::vector<char> content(data, data + size);
  // A mutation would never get past the header's checksum, so it is put right.
  if (constexpr size_t page = 4096, field = 12; size >= page) {
    std::memset(content.data() + field, 0, 4);
    const uint32_t checksum = crc32c({content.data(), page});
    std::memcpy(content.data() + field, &checksum, 4);
  }
  try {
    const EngineFile file(std::move(content), "the input", "engine");
    for (const auto& section : file.header().at("sections").items()) crc32c(file.section(section.key()));
  } catch (const Error&) {
  }
  return 0;
}
