#include <random>

#include "check.hpp"
#include "digest/crc32c.hpp"
#include "digest/sha256.hpp"

using namespace tensoracle::core;

namespace {

std::string random_bytes(size_t size) {
  std::mt19937 random(7);
  std::string bytes(size, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

}  // namespace

TEST(sha256_matches_the_fips_vectors_on_both_paths) {
  for (const Instructions path : {Instructions::best, Instructions::portable}) {
    const auto hash = [&](std::string_view bytes) { return to_hex(Sha256(path).update(bytes).finish()); };
    CHECK(hash("") == "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
    CHECK(hash("abc") == "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
    CHECK(hash("abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq") ==
          "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1");
    CHECK(hash(std::string(1000000, 'a')) ==
          "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0");
  }
}

TEST(two_streams_hash_as_they_would_alone) {
  const std::string bytes = random_bytes(1000);
  for (size_t size = 0; size < 300; ++size) {
    const std::string_view one(bytes.data() + 1, size), two(bytes.data() + 400, 2 * size);
    Sha256 first, second;
    Sha256::update_both(first, one, second, two);
    CHECK(first.finish() == Sha256(Instructions::portable).update(one).finish());
    CHECK(second.finish() == Sha256(Instructions::portable).update(two).finish());
  }
}

TEST(crc32c_matches_rfc_3720_on_both_paths) {
  for (const Instructions path : {Instructions::best, Instructions::portable}) {
    CHECK(crc32c("123456789", 0, path) == 0xe3069283);
    CHECK(crc32c(std::string(32, '\0'), 0, path) == 0x8a9136aa);
    CHECK(crc32c(std::string(32, '\xff'), 0, path) == 0x62a8ab43);
    CHECK(crc32c("6789", crc32c("12345", 0, path), path) == 0xe3069283);
  }
}

TEST(crc32c_lanes_agree_with_the_portable_path) {
  const std::string bytes = random_bytes(200000);
  for (const size_t size : {49151u, 49152u, 49153u, 98304u, 199999u}) {
    const std::string_view part(bytes.data() + 1, size);
    CHECK(crc32c(part, 5) == crc32c(part, 5, Instructions::portable));
  }
}
