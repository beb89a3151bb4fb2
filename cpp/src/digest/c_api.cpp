#include <cstring>

#include "abi/error.hpp"
#include "digest/content_digest.hpp"
#include "digest/crc32c.hpp"
#include "digest/sha256.hpp"
#include "tensoracle/c/digest.h"

using namespace tensoracle::core;

namespace {

void deliver(const std::string& digits, char* destination) {
  std::memcpy(destination, digits.c_str(), TENSORACLE_DIGEST_SIZE);
}

}  // namespace

void tensoracle_sha256(const void* data, size_t size, char digest[TENSORACLE_DIGEST_SIZE]) {
  digest[0] = '\0';
  guard(nullptr, [&] { deliver(sha256_hex({static_cast<const char*>(data), size}), digest); });
}

uint32_t tensoracle_crc32c(uint32_t crc, const void* data, size_t size) {
  return crc32c({static_cast<const char*>(data), size}, crc);
}

tensoracle_status tensoracle_digest_file(const char* path, uint32_t threads,
                                         char digest[TENSORACLE_DIGEST_SIZE], tensoracle_error** error) {
  return guard(error, [&] {
    deliver(content_digest(File(required(path, "path")), threads), required(digest, "digest"));
  });
}

tensoracle_status tensoracle_digest_bytes(const void* data, size_t size, char digest[TENSORACLE_DIGEST_SIZE],
                                          tensoracle_error** error) {
  return guard(error, [&] {
    deliver(content_digest(std::string_view(static_cast<const char*>(data), size)),
            required(digest, "digest"));
  });
}
