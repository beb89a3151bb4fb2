// CRC-32C (Castagnoli, RFC 3720).
#pragma once

#include <cstdint>
#include <string_view>

#include "digest/instructions.hpp"

namespace tensoracle::core {

// Continues `crc`, which is 0 at the start.
uint32_t crc32c(std::string_view bytes, uint32_t crc = 0, Instructions instructions = Instructions::best);

}  // namespace tensoracle::core
