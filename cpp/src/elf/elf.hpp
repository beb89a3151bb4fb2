// 64-bit little-endian ELF files, read in place and never loaded: cubins and shared libraries.
#pragma once

#include <vector>

#include "elf/bytes.hpp"

namespace tensoracle::core {

struct ElfSection {
  std::string_view name;
  uint32_t type, link, info;
  uint64_t offset, size;
};

struct ElfSymbol {
  std::string_view name;
  uint8_t binding, type, other;
  uint16_t section;
  uint64_t address, size;
};

class Elf {
 public:
  static constexpr uint16_t kCudaMachine = 190;

  static bool has_magic(std::string_view bytes) { return bytes.substr(0, 4) == "\177ELF"; }

  // Checks the header, and that every section and segment lies inside the file.
  explicit Elf(Bytes file);

  uint8_t abi_version() const { return file_.at<uint8_t>(8); }
  uint16_t machine() const { return file_.at<uint16_t>(18); }
  uint32_t flags() const { return file_.at<uint32_t>(48); }
  bool is_relocatable() const { return file_.at<uint16_t>(16) == 1; }
  bool is_shared_library() const { return file_.at<uint16_t>(16) == 3; }

  const std::vector<ElfSection>& sections() const { return sections_; }
  Bytes content(const ElfSection& section) const { return file_.part(section.offset, section.size); }

  // The full symbol table, in order.
  std::vector<ElfSymbol> symbols() const;
  // What a shared library defines for dlsym.
  std::vector<ElfSymbol> exports() const;
  // The bytes that a loader would put at a symbol's address.
  std::string_view loaded_bytes(const ElfSymbol& symbol) const;

 private:
  struct Segment {
    uint64_t address;
    Bytes content;
  };

  std::vector<ElfSymbol> symbol_table(uint32_t type) const;

  Bytes file_;
  std::vector<ElfSection> sections_;
  std::vector<Segment> segments_;
};

}  // namespace tensoracle::core
