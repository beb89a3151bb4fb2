// The container of engines and their side files. Integers are little-endian, and every byte is under a
// checksum.
//
//   file   = magic:8 version:u32 header_crc:u32 header_size:u32 chunk_count:u32 body_size:u64
//            header chunk_crc:u32... zeros body
//   header = JSON: {"kind", "sections": {name: [offset in the body, size]}, ...}
//   body   = the sections, each at a multiple of 64. The body starts at a multiple of 4096.
//
// header_crc is the CRC-32C of all that is before the body, with its own field read as zero. Each chunk_crc
// covers 1 MiB of the body. The first 16 bytes keep their meaning in every version.
//
// Version 2 is an engine that has the section "program" in place of "plan" (program/program.hpp). Every other
// file is written as version 1.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "abi/json.hpp"
#include "platform/atomic_file.hpp"

namespace tensoracle::core {

inline constexpr uint32_t kEngineFileVersion = 2;
inline constexpr uint32_t kMaxEngineHeader = 16 << 20;

struct EngineFileHead {
  Json header;
  // Tells one build from another, since it covers the chunks' checksums.
  uint32_t checksum = 0;
  uint64_t body_offset = 0, file_size = 0;
  std::vector<uint32_t> chunk_checksums;
};

// Verifies all but the body, and reads none of it. An engine's key is checked against its identity.
EngineFileHead read_engine_head(const File& file);

// When an engine was built, in nanoseconds since 1970. Early entries give only the second.
int64_t build_time(const Json& header);

struct Section {
  std::string name;
  std::string_view bytes;
};

// Passes the file's bytes to `write`, in order.
void encode_engine_file(Json header, const std::vector<Section>& sections,
                        const std::function<void(std::string_view)>& write);

// A whole file, verified. Failures are TENSORACLE_CORRUPT_ENGINE, or TENSORACLE_INCOMPATIBLE_ENGINE for a
// later format.
class EngineFile {
 public:
  // Maps the file. `kind` is the one that its header must have.
  EngineFile(const File& file, const char* kind);
  // Takes a file's content. `name` is for messages.
  EngineFile(std::vector<char> content, const std::string& name, const char* kind);
  // Maps a file that is one section, "plan", and nothing else. There is nothing to verify.
  static EngineFile around_plan(const File& file, Json header);

  const EngineFileHead& head() const { return head_; }
  const Json& header() const { return head_.header; }
  bool has_section(const std::string& name) const { return header().at("sections").contains(name); }
  std::string_view section(const std::string& name) const;
  void release_pages() const { mapping_.release_pages(); }

 private:
  EngineFile() = default;
  void verify(const char* kind) const;

  std::string name_;
  EngineFileHead head_;
  Mapping mapping_;
  std::vector<char> owned_;
  std::string_view content_;
};

}  // namespace tensoracle::core
