#include "elf/elf.hpp"

#include <algorithm>

namespace tensoracle::core {
namespace {

constexpr uint64_t kHeaderSize = 64, kSectionSize = 64, kSegmentSize = 56, kSymbolSize = 24;
constexpr uint32_t kSymbols = 2, kNoBits = 8, kDynamicSymbols = 11, kFirstProcessorType = 0x70000000;
constexpr uint32_t kLoadSegment = 1;

// The header describes each of its two tables with an offset, an entry size and, right after that, a count.
Bytes header_table(const Bytes& file, uint64_t offset_at, uint64_t entry_size_at, uint64_t entry_size) {
  const uint64_t count = file.at<uint16_t>(entry_size_at + 2);
  if (count == 0) return file.part(0, 0);
  if (const auto found = file.at<uint16_t>(entry_size_at); found != entry_size) {
    file.blame()("malformed", "is damaged: a table has entries of ", found, " bytes instead of ", entry_size);
  }
  return file.part(file.at<uint64_t>(offset_at), count * entry_size);
}

}  // namespace

Elf::Elf(Bytes file) : file_(file) {
  if (!has_magic(file.view())) file.blame()("not_elf", "is not an ELF file");
  const Bytes header = file.part(0, kHeaderSize);
  if (header.at<uint8_t>(4) != 2 || header.at<uint8_t>(5) != 1) {
    file.blame()("not_elf", "is not a 64-bit little-endian ELF file");
  }

  const Bytes segments = header_table(file, 32, 54, kSegmentSize);
  for (uint64_t at = 0; at < segments.size(); at += kSegmentSize) {
    if (segments.at<uint32_t>(at) != kLoadSegment) continue;
    const auto size = segments.at<uint64_t>(at + 32);
    if (size == 0) continue;
    segments_.push_back({segments.at<uint64_t>(at + 16), file.part(segments.at<uint64_t>(at + 8), size)});
  }

  const Bytes table = header_table(file, 40, 58, kSectionSize);
  if (table.size() == 0) file.blame()("malformed", "has no section table");
  const Bytes names_entry = table.part(header.at<uint16_t>(62) * kSectionSize, kSectionSize);
  const Bytes names = file.part(names_entry.at<uint64_t>(24), names_entry.at<uint64_t>(32));
  for (uint64_t at = 0; at < table.size(); at += kSectionSize) {
    const Bytes entry = table.part(at, kSectionSize);
    sections_.push_back({names.name_at(entry.at<uint32_t>(0)), entry.at<uint32_t>(4), entry.at<uint32_t>(40),
                         entry.at<uint32_t>(44), entry.at<uint64_t>(24), entry.at<uint64_t>(32)});
    // Some of CUDA's own section types also take no room in the file. Those are checked when they are read.
    const ElfSection& section = sections_.back();
    if (section.type != kNoBits && section.type < kFirstProcessorType) content(section);
  }
}

std::vector<ElfSymbol> Elf::symbol_table(uint32_t type) const {
  const auto section = std::find_if(sections_.begin(), sections_.end(),
                                    [type](const ElfSection& candidate) { return candidate.type == type; });
  if (section == sections_.end()) return {};
  if (section->link >= sections_.size()) file_.blame()("malformed", "is damaged: its symbols have no names");
  const Bytes table = content(*section), names = content(sections_[section->link]);
  std::vector<ElfSymbol> found;
  for (uint64_t at = 0; at < table.size(); at += kSymbolSize) {
    const Bytes entry = table.part(at, kSymbolSize);
    const auto info = entry.at<uint8_t>(4);
    found.push_back({names.name_at(entry.at<uint32_t>(0)), static_cast<uint8_t>(info >> 4),
                     static_cast<uint8_t>(info & 15), entry.at<uint8_t>(5), entry.at<uint16_t>(6),
                     entry.at<uint64_t>(8), entry.at<uint64_t>(16)});
  }
  return found;
}

std::vector<ElfSymbol> Elf::symbols() const { return symbol_table(kSymbols); }

std::vector<ElfSymbol> Elf::exports() const {
  std::vector<ElfSymbol> found;
  for (const ElfSymbol& symbol : symbol_table(kDynamicSymbols)) {
    const int visibility = symbol.other & 3;
    const bool defined = symbol.section != 0, local = symbol.binding == 0;
    const bool hidden = visibility == 1 || visibility == 2;
    if (defined && !local && !hidden) found.push_back(symbol);
  }
  return found;
}

std::string_view Elf::loaded_bytes(const ElfSymbol& symbol) const {
  for (const Segment& segment : segments_) {
    if (symbol.address >= segment.address && symbol.address - segment.address < segment.content.size()) {
      return segment.content.part(symbol.address - segment.address, symbol.size).view();
    }
  }
  file_.blame()("malformed", "does not hold the bytes of its symbol ", quote(symbol.name));
}

}  // namespace tensoracle::core
