// The digest of a file's content, computed on all cores:
//
//   leaf   = SHA-256(each 1 MiB chunk; the last may be shorter, and empty content has none)
//   digest = SHA-256("tensoracle-tree-1" || size as u64 little-endian || leaf...)
#pragma once

#include <string>
#include <string_view>

#include "platform/file.hpp"

namespace tensoracle::core {

std::string content_digest(const File& file, unsigned threads = 0);
std::string content_digest(std::string_view bytes, unsigned threads = 0);

}  // namespace tensoracle::core
