#include "store/engine_file.hpp"

#include <algorithm>
#include <cstring>

#include "digest/crc32c.hpp"
#include "identity/identity.hpp"
#include "platform/folder.hpp"
#include "platform/threads.hpp"
#include "store/bare_plan.hpp"

namespace tensoracle::core {
namespace {

constexpr char kMagic[8] = {'\x89', 'T', 'O', 'R', 'C', 'L', '\r', '\n'};
constexpr uint64_t kChunk = 1 << 20, kPage = 4096, kSectionAlignment = 64;
// Starting a thread costs about as much as checking this many chunks.
constexpr size_t kChunksPerThread = 4;

struct Prefix {
  char magic[8];
  uint32_t version, header_crc, header_size, chunk_count;
  uint64_t body_size;
};
static_assert(sizeof(Prefix) == 32);

constexpr uint64_t round_up(uint64_t size, uint64_t unit) { return (size + unit - 1) / unit * unit; }

uint64_t body_offset(const Prefix& prefix) {
  return round_up(sizeof prefix + uint64_t{prefix.header_size} + 4 * uint64_t{prefix.chunk_count}, kPage);
}

unsigned threads_for(size_t chunks) {
  return static_cast<unsigned>(std::min<size_t>(available_cores(), chunks / kChunksPerThread + 1));
}

template <class... Parts>
[[noreturn]] void refuse_file(const char* kind, const std::string& name, const Parts&... parts) {
  throw Error(TENSORACLE_CORRUPT_ENGINE, text(quote(name), " ", parts...), kind);
}

void check_header(const Json& header, const Prefix& prefix, const std::string& name) {
  const uint64_t body_size = prefix.body_size;
  for (const auto& [section, place] : header.at("sections").get_ref<const Json::object_t&>()) {
    const uint64_t offset = place.at(0), size = place.at(1);
    if (offset > body_size || size > body_size - offset || offset % kSectionAlignment != 0) {
      refuse_file("malformed", name, "is damaged: its section ", quote(section), " is out of place");
    }
  }
  if (header.at("kind").get<std::string>() != "engine") return;
  const Json& identity = header.at("identity");
  if (header.at("key").get<std::string>() != key_of(identity)) {
    refuse_file("key", name, "is damaged: its key is not the digest of its identity");
  }
  if (!identity.at("name").is_string() || !identity.at("backend").at("name").is_string() ||
      !identity.at("backend").at("version").is_string() || !identity.at("target").is_object() ||
      !identity.at("settings").is_object() || !header.at("build").is_object() ||
      !header.at("io").is_array() ||
      !header.at("sections").contains(prefix.version < 2 ? "plan" : "program")) {
    refuse_file("malformed", name, "is damaged: its header is incomplete");
  }
}

// `read(offset, destination, size)` copies from the file.
EngineFileHead parse_head(uint64_t file_size, const std::string& name,
                          const std::function<void(uint64_t, char*, size_t)>& read) {
  if (file_size == 0) refuse_file("empty", name, "is empty");
  std::string start(std::min(file_size, kPage), '\0');
  read(0, start.data(), start.size());
  if (!starts_with({kMagic, sizeof kMagic}, start.substr(0, sizeof kMagic))) {
    if (starts_with(start, "version https://git-lfs"))
      refuse_file("lfs_pointer", name, "is a Git LFS pointer; run `git lfs pull`");
    refuse_file("foreign", name, "is not a tensoracle engine file",
                is_bare_plan(start) ? ": it is a bare TensorRT plan, with no identity or checksums. "
                                      "load_plan, `tensoracle run` and `tensoracle bench` take one."
                                    : "");
  }
  if (start.size() < kPage) refuse_file("truncated", name, "is truncated: it ends inside its header");
  Prefix prefix;
  std::memcpy(&prefix, start.data(), sizeof prefix);
  if (prefix.version > kEngineFileVersion) {
    throw Error(TENSORACLE_INCOMPATIBLE_ENGINE,
                text(quote(name), " has format version ", prefix.version, "; this tensoracle reads up to ",
                     kEngineFileVersion, ". Upgrade tensoracle."),
                "format");
  }
  if (prefix.header_size > kMaxEngineHeader) {
    refuse_file("limit", name, "is damaged: it declares a header of ", prefix.header_size,
                " bytes; the limit is ", kMaxEngineHeader);
  }
  if (prefix.body_size >> 48 || prefix.chunk_count != round_up(prefix.body_size, kChunk) / kChunk) {
    refuse_file("checksum", name, "is damaged: the sizes in its header disagree");
  }
  EngineFileHead head;
  head.body_offset = body_offset(prefix);
  head.file_size = head.body_offset + prefix.body_size;
  if (file_size != head.file_size) {
    refuse_file(file_size < head.file_size ? "truncated" : "trailing", name,
                file_size < head.file_size ? "is truncated" : "is damaged", ": it has ", file_size,
                " bytes instead of ", head.file_size);
  }
  start.resize(head.body_offset);
  read(kPage, start.data() + kPage, start.size() - kPage);
  std::memset(start.data() + offsetof(Prefix, header_crc), 0, sizeof prefix.header_crc);
  head.checksum = crc32c(start);
  if (head.checksum != prefix.header_crc)
    refuse_file("checksum", name, "is damaged: its header fails its checksum");

  const std::string what = "the header of " + quote(name);
  head.header =
      parse_json({start.data() + sizeof prefix, prefix.header_size}, TENSORACLE_CORRUPT_ENGINE, what);
  read_json(TENSORACLE_CORRUPT_ENGINE, what, [&] { check_header(head.header, prefix, name); });
  head.chunk_checksums.resize(prefix.chunk_count);
  std::copy_n(start.data() + sizeof prefix + prefix.header_size, 4 * size_t{prefix.chunk_count},
              reinterpret_cast<char*>(head.chunk_checksums.data()));
  return head;
}

// The checksums of the chunks of `pieces`, laid end to end.
std::vector<uint32_t> checksum_chunks(const std::vector<std::string_view>& pieces, uint64_t size) {
  std::vector<uint32_t> checksums(round_up(size, kChunk) / kChunk);
  parallel_for(checksums.size(), threads_for(checksums.size()), [&](size_t chunk) {
    uint64_t skip = chunk * kChunk, left = kChunk;
    for (const std::string_view piece : pieces) {
      const std::string_view part = piece.substr(std::min<uint64_t>(skip, piece.size()), left);
      skip -= std::min<uint64_t>(skip, piece.size());
      left -= part.size();
      if (part.size() == kChunk) Mapping::prefault(part);
      checksums[chunk] = crc32c(part, checksums[chunk]);
    }
  });
  return checksums;
}

}  // namespace

EngineFileHead read_engine_head(const File& file) {
  return parse_head(file.stamp().size, file.path(), [&](uint64_t offset, char* destination, size_t size) {
    file.read(offset, destination, size);
  });
}

int64_t build_time(const Json& header) {
  constexpr int64_t kSecond = 1'000'000'000;
  const auto part = [&](const char* field, int64_t most) {
    const Json value = header.at("build").value(field, Json());
    return value.is_number_integer() ? std::clamp<int64_t>(value.get<int64_t>(), 0, most) : 0;
  };
  return part("time", INT64_MAX / kSecond - 1) * kSecond + part("nanosecond", kSecond - 1);
}

void encode_engine_file(Json header, const std::vector<Section>& sections,
                        const std::function<void(std::string_view)>& write) {
  static constexpr char zeros[kSectionAlignment] = {};
  Prefix prefix{};
  std::vector<std::string_view> pieces;
  header["sections"] = Json::object();
  for (const Section& section : sections) {
    const uint64_t offset = round_up(prefix.body_size, kSectionAlignment);
    pieces.emplace_back(zeros, offset - prefix.body_size);
    pieces.push_back(section.bytes);
    header["sections"][section.name] = {offset, section.bytes.size()};
    prefix.body_size = offset + section.bytes.size();
  }
  const std::string printed = dump_json(header);
  if (printed.size() > kMaxEngineHeader) {
    fail(TENSORACLE_INVALID_ARGUMENT, "the engine's header would have ", printed.size(),
         " bytes; the limit is ", kMaxEngineHeader);
  }
  const std::vector<uint32_t> checksums = checksum_chunks(pieces, prefix.body_size);
  std::memcpy(prefix.magic, kMagic, sizeof kMagic);
  prefix.version = header.at("sections").contains("program") ? 2 : 1;
  prefix.header_size = static_cast<uint32_t>(printed.size());
  prefix.chunk_count = static_cast<uint32_t>(checksums.size());

  std::string start(reinterpret_cast<const char*>(&prefix), sizeof prefix);
  start += printed;
  for (const uint32_t& checksum : checksums)
    start.append(reinterpret_cast<const char*>(&checksum), sizeof checksum);
  start.resize(body_offset(prefix));
  const uint32_t checksum = crc32c(start);
  std::memcpy(start.data() + offsetof(Prefix, header_crc), &checksum, sizeof checksum);
  write(start);
  for (const std::string_view piece : pieces) write(piece);
}

EngineFile::EngineFile(const File& file, const char* kind)
    : name_(file.path()), head_(read_engine_head(file)), mapping_(file), content_(mapping_.bytes()) {
  verify(kind);
}

EngineFile::EngineFile(std::vector<char> content, const std::string& name, const char* kind)
    : name_(name), owned_(std::move(content)), content_(owned_.data(), owned_.size()) {
  head_ = parse_head(content_.size(), name, [&](uint64_t offset, char* destination, size_t size) {
    content_.copy(destination, size, offset);
  });
  verify(kind);
}

EngineFile EngineFile::around_plan(const File& file, Json header) {
  EngineFile made;
  made.name_ = file.path();
  made.mapping_ = Mapping(file);
  made.content_ = made.mapping_.bytes();
  made.head_.file_size = made.content_.size();
  made.head_.header = std::move(header);
  made.head_.header["sections"]["plan"] = {0, made.content_.size()};
  return made;
}

void EngineFile::verify(const char* kind) const {
  if (const std::string found = header().at("kind"); found != kind) {
    refuse_file("foreign", name_, "holds ", quote(found), ", not ", quote(kind));
  }
  if (content_.size() != head_.file_size) refuse_file("truncated", name_, "changed while it was opened");
  const std::string_view body = content_.substr(head_.body_offset);
  const std::vector<uint32_t> found = checksum_chunks({body}, body.size());
  const auto wrong = std::mismatch(found.begin(), found.end(), head_.chunk_checksums.begin()).first;
  if (wrong != found.end()) {
    refuse_file("checksum", name_, "is damaged: the chunk at byte ",
                head_.body_offset + static_cast<uint64_t>(wrong - found.begin()) * kChunk,
                " fails its checksum");
  }
}

std::string_view EngineFile::section(const std::string& name) const {
  const Json& sections = header().at("sections");
  const auto place = sections.find(name);
  if (place == sections.end()) refuse_file("malformed", name_, "has no section ", quote(name));
  return content_.substr(head_.body_offset + place->at(0).get<uint64_t>(), place->at(1).get<uint64_t>());
}

}  // namespace tensoracle::core
