#include "digest/sha256.hpp"

#include <algorithm>
#include <cstring>

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#endif

namespace tensoracle::core {
namespace {

constexpr size_t kBlock = 64;
alignas(16) constexpr uint32_t kRound[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

constexpr uint32_t rotate(uint32_t value, int bits) { return value >> bits | value << (32 - bits); }

void compress_portable(uint32_t* state, const char* block) {
  uint32_t schedule[64];
  for (size_t i = 0; i < 16; ++i) {
    const auto* word = reinterpret_cast<const uint8_t*>(block) + 4 * i;
    schedule[i] = uint32_t{word[0]} << 24 | uint32_t{word[1]} << 16 | uint32_t{word[2]} << 8 | word[3];
  }
  for (size_t i = 16; i < 64; ++i) {
    const uint32_t early = schedule[i - 15], late = schedule[i - 2];
    schedule[i] = schedule[i - 16] + (rotate(early, 7) ^ rotate(early, 18) ^ early >> 3) + schedule[i - 7] +
                  (rotate(late, 17) ^ rotate(late, 19) ^ late >> 10);
  }
  uint32_t a = state[0], b = state[1], c = state[2], d = state[3];
  uint32_t e = state[4], f = state[5], g = state[6], h = state[7];
#pragma GCC unroll 8
  for (size_t i = 0; i < 64; ++i) {
    const uint32_t first =
        h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + ((e & f) ^ (~e & g)) + kRound[i] + schedule[i];
    const uint32_t second = (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    h = g, g = f, f = e, e = d + first, d = c, c = b, b = a, a = first + second;
  }
  const uint32_t result[8] = {a, b, c, d, e, f, g, h};
  for (size_t i = 0; i < 8; ++i) state[i] += result[i];
}

#if defined(__x86_64__)

bool has_hardware() {
  static const bool present = [] {
    unsigned a, b, c, d;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_SHA) && __builtin_cpu_supports("sse4.1");
  }();
  return present;
}

template <size_t Streams>
__attribute__((target("sha,sse4.1"))) void compress_hardware(std::array<uint32_t*, Streams> states,
                                                             std::array<const char*, Streams> data,
                                                             size_t count) {
  const __m128i big_endian = _mm_set_epi8(12, 13, 14, 15, 8, 9, 10, 11, 4, 5, 6, 7, 0, 1, 2, 3);
  // The instructions hold the state as the words (a, b, e, f) and (c, d, g, h).
  __m128i abef[Streams], cdgh[Streams];
  for (size_t s = 0; s < Streams; ++s) {
    const auto* word = reinterpret_cast<const int*>(states[s]);
    abef[s] = _mm_set_epi32(word[0], word[1], word[4], word[5]);
    cdgh[s] = _mm_set_epi32(word[2], word[3], word[6], word[7]);
  }
  for (size_t block = 0; block < count; ++block) {
    __m128i words[Streams][4], abef_before[Streams], cdgh_before[Streams];
    for (size_t s = 0; s < Streams; ++s) abef_before[s] = abef[s], cdgh_before[s] = cdgh[s];
#pragma GCC unroll 16
    for (size_t group = 0; group < 16; ++group) {
#pragma GCC unroll 2
      for (size_t s = 0; s < Streams; ++s) {
        __m128i& current = words[s][group % 4];
        if (group < 4) {
          const auto* source = reinterpret_cast<const __m128i*>(data[s] + block * kBlock) + group;
          current = _mm_shuffle_epi8(_mm_loadu_si128(source), big_endian);
        } else {
          const __m128i last = words[s][(group + 3) % 4];
          const __m128i seven_back = _mm_alignr_epi8(last, words[s][(group + 2) % 4], 4);
          const __m128i partial = _mm_sha256msg1_epu32(current, words[s][(group + 1) % 4]);
          current = _mm_sha256msg2_epu32(_mm_add_epi32(partial, seven_back), last);
        }
        const __m128i input =
            _mm_add_epi32(current, _mm_load_si128(reinterpret_cast<const __m128i*>(kRound) + group));
        cdgh[s] = _mm_sha256rnds2_epu32(cdgh[s], abef[s], input);
        abef[s] = _mm_sha256rnds2_epu32(abef[s], cdgh[s], _mm_unpackhi_epi64(input, input));
      }
    }
    for (size_t s = 0; s < Streams; ++s) {
      abef[s] = _mm_add_epi32(abef[s], abef_before[s]);
      cdgh[s] = _mm_add_epi32(cdgh[s], cdgh_before[s]);
    }
  }
  for (size_t s = 0; s < Streams; ++s) {
    auto* halves = reinterpret_cast<__m128i*>(states[s]);
    _mm_storeu_si128(halves, _mm_shuffle_epi32(_mm_unpackhi_epi64(cdgh[s], abef[s]), 0x1b));
    _mm_storeu_si128(halves + 1, _mm_shuffle_epi32(_mm_unpacklo_epi64(cdgh[s], abef[s]), 0x1b));
  }
}

#else

bool has_hardware() { return false; }

template <size_t Streams>
void compress_hardware(std::array<uint32_t*, Streams>, std::array<const char*, Streams>, size_t) {}

#endif

}  // namespace

Sha256::Sha256(Instructions instructions)
    : state_{0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19},
      hardware_(instructions == Instructions::best && has_hardware()) {}

void Sha256::compress(const char* blocks, size_t count) {
  if (hardware_) return compress_hardware<1>({state_}, {blocks}, count);
  for (size_t block = 0; block < count; ++block) compress_portable(state_, blocks + block * kBlock);
}

Sha256& Sha256::update(std::string_view bytes) {
  while (!bytes.empty()) {
    const size_t filled = length_ % kBlock;
    size_t taken;
    if (filled == 0 && bytes.size() >= kBlock) {
      taken = bytes.size() / kBlock * kBlock;
      compress(bytes.data(), taken / kBlock);
    } else {
      taken = std::min(bytes.size(), kBlock - filled);
      std::memcpy(pending_ + filled, bytes.data(), taken);
      if (filled + taken == kBlock) compress(pending_, 1);
    }
    length_ += taken;
    bytes.remove_prefix(taken);
  }
  return *this;
}

void Sha256::update_both(Sha256& first, std::string_view first_bytes, Sha256& second,
                         std::string_view second_bytes) {
  size_t together = 0;
  if (first.hardware_ && second.hardware_ && first.length_ % kBlock == 0 && second.length_ % kBlock == 0) {
    together = std::min(first_bytes.size(), second_bytes.size()) / kBlock * kBlock;
    compress_hardware<2>({first.state_, second.state_}, {first_bytes.data(), second_bytes.data()},
                         together / kBlock);
    first.length_ += together;
    second.length_ += together;
  }
  first.update(first_bytes.substr(together));
  second.update(second_bytes.substr(together));
}

Digest Sha256::finish() {
  const uint64_t bits = length_ * 8;
  char padding[kBlock + 8] = {'\x80'};
  const size_t before_length = kBlock - (length_ + 8) % kBlock;
  for (size_t i = 0; i < 8; ++i) padding[before_length + i] = static_cast<char>(bits >> (56 - 8 * i));
  update({padding, before_length + 8});
  Digest digest;
  for (size_t i = 0; i < digest.size(); ++i)
    digest[i] = static_cast<uint8_t>(state_[i / 4] >> (24 - 8 * (i % 4)));
  return digest;
}

std::string to_hex(const Digest& digest) {
  std::string digits;
  for (const uint8_t byte : digest) {
    digits += "0123456789abcdef"[byte >> 4];
    digits += "0123456789abcdef"[byte & 15];
  }
  return digits;
}

std::string sha256_hex(std::string_view bytes) { return to_hex(Sha256().update(bytes).finish()); }

bool is_hex(std::string_view digits) { return digits.find_first_not_of("0123456789abcdef") == digits.npos; }

}  // namespace tensoracle::core
