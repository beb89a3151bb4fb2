// SHA-256 (FIPS 180-4).
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "digest/instructions.hpp"

namespace tensoracle::core {

using Digest = std::array<uint8_t, 32>;

class Sha256 {
 public:
  explicit Sha256(Instructions instructions = Instructions::best);
  Sha256& update(std::string_view bytes);
  Digest finish();

  // Feeds two hashes at once. One stream leaves the CPU's hash unit idle between dependent
  // rounds; a second one fills those gaps.
  static void update_both(Sha256& first, std::string_view first_bytes, Sha256& second,
                          std::string_view second_bytes);

 private:
  void compress(const char* blocks, size_t count);

  uint32_t state_[8];
  char pending_[64];
  uint64_t length_ = 0;
  bool hardware_;
};

std::string to_hex(const Digest& digest);
std::string sha256_hex(std::string_view bytes);
bool is_hex(std::string_view digits);

}  // namespace tensoracle::core
