#include "digest/crc32c.hpp"

#include <array>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace tensoracle::core {
namespace {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the core reads its formats as little-endian words");

// Polynomials are bit-reflected: the highest bit is the constant term.
constexpr uint32_t times_x(uint32_t value) { return value >> 1 ^ (value & 1 ? 0x82f63b78u : 0); }

constexpr auto kTables = [] {
  std::array<std::array<uint32_t, 256>, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t value = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) value = times_x(value);
      table[byte] = value;
    }
  }
  return tables;
}();

uint64_t word_at(const char* data) {
  uint64_t word;
  std::memcpy(&word, data, sizeof word);
  return word;
}

uint32_t advance_portable(uint32_t state, std::string_view bytes) {
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    const uint64_t word = word_at(bytes.data()) ^ state;
    state = 0;
#pragma GCC unroll 8
    for (size_t i = 0; i < 8; ++i) state ^= kTables[7 - i][word >> 8 * i & 0xff];
  }
  for (const char byte : bytes) state = state >> 8 ^ kTables[0][(state ^ static_cast<uint8_t>(byte)) & 0xff];
  return state;
}

#if defined(__x86_64__)

constexpr uint32_t multiply(uint32_t left, uint32_t right) {
  uint32_t product = 0;
  for (; left != 0; left <<= 1, right = times_x(right)) product ^= left >> 31 ? right : 0;
  return product;
}

// The instruction takes three cycles and can start every cycle, so three lanes run side by side. A lane's
// result is then moved past the next lane by multiplying it with x^(bits in a lane).
constexpr size_t kLane = 1 << 14;
constexpr uint32_t kPastOneLane = [] {
  uint32_t power = 1u << 30;
  for (size_t bits = 1; bits < 8 * kLane; bits *= 2) power = multiply(power, power);
  return power;
}();

__attribute__((target("sse4.2"))) uint32_t advance_hardware(uint32_t state, std::string_view bytes) {
  for (; bytes.size() >= 3 * kLane; bytes.remove_prefix(3 * kLane)) {
    uint64_t first = state, second = 0, third = 0;
    for (const char* data = bytes.data(); data != bytes.data() + kLane; data += 8) {
      first = _mm_crc32_u64(first, word_at(data));
      second = _mm_crc32_u64(second, word_at(data + kLane));
      third = _mm_crc32_u64(third, word_at(data + 2 * kLane));
    }
    state = multiply(kPastOneLane, static_cast<uint32_t>(first)) ^ static_cast<uint32_t>(second);
    state = multiply(kPastOneLane, state) ^ static_cast<uint32_t>(third);
  }
  for (; bytes.size() >= 8; bytes.remove_prefix(8)) {
    state = static_cast<uint32_t>(_mm_crc32_u64(state, word_at(bytes.data())));
  }
  return advance_portable(state, bytes);
}

#endif

}  // namespace

uint32_t crc32c(std::string_view bytes, uint32_t crc, [[maybe_unused]] Instructions instructions) {
#if defined(__x86_64__)
  if (instructions == Instructions::best && __builtin_cpu_supports("sse4.2"))
    return ~advance_hardware(~crc, bytes);
#endif
  return ~advance_portable(~crc, bytes);
}

}  // namespace tensoracle::core
