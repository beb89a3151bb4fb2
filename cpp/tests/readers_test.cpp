// Seeded properties of the safetensors and engine-file readers.
#include <random>

#include "check.hpp"
#include "digest/crc32c.hpp"
#include "store/engine_file.hpp"
#include "weights/safetensors.hpp"

using namespace tensoracle::core;
using tensoracle::test::failure_of;

namespace {

std::vector<char> encode(const std::vector<Section>& sections) {
  std::vector<char> content;
  encode_engine_file({{"kind", "test"}}, sections, [&](std::string_view bytes) {
    content.insert(content.end(), bytes.begin(), bytes.end());
  });
  return content;
}

bool refused(std::vector<char> content) {
  return !failure_of([&] { EngineFile(std::move(content), "file", "test"); }).empty();
}

}  // namespace

TEST(sections_of_any_size_come_back_aligned_and_whole) {
  std::mt19937 random(1);
  std::string bytes((2 << 20) + 100, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  for (const size_t size : {0u, 1u, 64u, 65u, (1u << 20) - 1, 1u << 20, (2u << 20) + 1}) {
    const std::string_view first(bytes.data(), size), second(bytes.data() + 7, random() % (1 << 20));
    const EngineFile file(encode({{"first", first}, {"second", second}}), "file", "test");
    CHECK(file.section("first") == first && file.section("second") == second);
    CHECK(file.head().body_offset % 4096 == 0);
    CHECK_FAILS(file.section("third"), "no section");
  }
}

TEST(every_flipped_byte_and_every_other_length_of_an_engine_file_is_refused) {
  const std::vector<char> good = encode({{"first", "a plan"}, {"second", "a record"}});
  CHECK(!refused(good));
  std::mt19937 random(2);
  for (size_t position = 0; position < good.size(); ++position) {
    std::vector<char> flipped = good;
    flipped[position] = static_cast<char>(flipped[position] ^ 1 << random() % 8);
    CHECK(refused(flipped));
    CHECK(refused({good.begin(), good.begin() + static_cast<ptrdiff_t>(position)}));
  }
  std::vector<char> longer = good;
  longer.push_back(0);
  CHECK(refused(longer));
}

TEST(a_bit_in_any_chunk_of_a_large_engine_file_is_found) {
  const std::vector<char> good = encode({{"plan", std::string(9 << 20, 'p')}});
  std::mt19937 random(3);
  for (size_t chunk = 0; chunk < 9; ++chunk) {
    std::vector<char> flipped = good;
    flipped[4096 + (chunk << 20) + random() % (1 << 20)] ^= 4;
    CHECK_FAILS(EngineFile(flipped, "file", "test"), text("chunk at byte ", 4096 + (chunk << 20)));
  }
}

TEST(an_oversized_header_is_refused_before_it_is_read) {
  std::vector<char> content = encode({});
  content[19] = 0x7f;
  CHECK_FAILS(EngineFile(content, "file", "test"), "the limit is 16777216");
  CHECK_FAILS(parse_json(std::string(1 << 20, '['), TENSORACLE_CORRUPT_ENGINE, "it"), "nests deeper than 32");
}

TEST(a_mutated_safetensors_file_is_refused_or_stays_in_bounds) {
  const std::string header =
      R"({"a":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]},"__metadata__":{"k":"v"},)"
      R"("b":{"dtype":"F4","shape":[4],"data_offsets":[24,26]}})";
  const std::string good =
      static_cast<char>(header.size()) + std::string(7, '\0') + header + std::string(26, 'x');
  CHECK(parse_safetensors(good, "file").tensors.size() == 2);
  std::mt19937 random(4);
  int accepted = 0;
  for (int round = 0; round < 5000; ++round) {
    // On the heap and of exact size, so that AddressSanitizer sees any read past the end.
    std::vector<char> content(good.begin(), good.end() - (round % 8 ? 0 : random() % good.size()));
    for (unsigned edit = random() % 3; edit-- > 0;)
      content[random() % content.size()] = "0123469-,\"[]{}e. "[random() % 17];
    failure_of([&] {
      for (const StoredTensor& tensor : parse_safetensors({content.data(), content.size()}, "file").tensors) {
        CHECK(bit_count(tensor.shape, tensor.dtype) == 8 * tensor.bytes.size());
        crc32c(tensor.bytes);
      }
      ++accepted;
    });
  }
  CHECK(accepted > 1000 && accepted < 4000);
}
