// A cubin is an ELF file. Facts about its kernels are records in sections named .nv.info and
// .nv.info.<symbol>:
//
//   record := format:1 attribute:1 value:2        (formats 1 to 3)
//           | 0x04     attribute:1 size:2 payload
#include <map>

#include "cubin/image.hpp"
#include "elf/elf.hpp"

namespace tensoracle::core {
namespace {

constexpr uint8_t kRecordWithPayload = 4;
constexpr uint8_t kStackSize = 0x12, kParameter = 0x17, kRegisterCount = 0x2f, kLargeParameter = 0x45;
constexpr uint8_t kAcceleratorTarget = 0x09;  // in .nv.compat
constexpr uint8_t kFunctionSymbol = 2, kEntryFlag = 0x10;

class Sections {
 public:
  explicit Sections(const Elf& elf) : elf_(elf) {
    for (const ElfSection& section : elf.sections()) by_name_.emplace(section.name, &section);
  }

  const ElfSection* find(std::string_view name) const {
    const auto found = by_name_.find(name);
    return found == by_name_.end() ? nullptr : found->second;
  }

  // Calls `visit(attribute, value)` for each record of a section, if there is such a section.
  template <class Visit>
  void for_each_record(std::string_view name, Visit&& visit) const {
    const ElfSection* section = find(name);
    if (!section) return;
    const Bytes records = elf_.content(*section);
    for (uint64_t at = 0; at < records.size();) {
      const bool has_payload = records.at<uint8_t>(at) == kRecordWithPayload;
      const Bytes value =
          has_payload ? records.part(at + 4, records.at<uint16_t>(at + 2)) : records.part(at + 2, 2);
      visit(records.at<uint8_t>(at + 1), value);
      at += 4 + (has_payload ? value.size() : 0);
    }
  }

 private:
  const Elf& elf_;
  std::map<std::string_view, const ElfSection*> by_name_;
};

Architecture architecture_of(const Elf& elf, const Sections& sections, const Blame& blame) {
  const bool recent = elf.abi_version() >= 8;
  const auto capability = static_cast<int>((recent ? elf.flags() >> 8 : elf.flags()) & 0xff);
  if (capability < 10) blame("malformed", "is damaged: it names no GPU architecture");
  // CUDA 12 marks sm90a and its like in the header, and CUDA 13 in a section.
  bool specific = elf.flags() & (recent ? 0x8 : 0x800);
  sections.for_each_record(".nv.compat", [&](uint8_t attribute, Bytes value) {
    if (attribute == kAcceleratorTarget) specific = value.at<uint8_t>(0) != 0;
  });
  return {capability, specific ? 'a' : '\0', false};
}

// payload := _:4 ordinal:2 offset:2 packed:4
std::vector<ParameterSlot> parameters_of(const std::string& symbol, const Sections& sections,
                                         const Blame& blame) {
  std::map<uint16_t, ParameterSlot> by_ordinal;
  sections.for_each_record(".nv.info." + symbol, [&](uint8_t attribute, Bytes value) {
    if (attribute != kParameter && attribute != kLargeParameter) return;
    const auto packed = value.at<uint32_t>(8);
    const ParameterSlot slot{value.at<uint16_t>(6), attribute == kParameter ? packed >> 18 : packed & 0xffff};
    if (!by_ordinal.emplace(value.at<uint16_t>(4), slot).second) {
      blame("malformed", "is damaged: it describes a parameter of ", quote(symbol), " twice");
    }
  });
  std::vector<ParameterSlot> parameters;
  for (const auto& [ordinal, slot] : by_ordinal) {
    if (ordinal != parameters.size())
      blame("malformed", "is damaged: it skips a parameter of ", quote(symbol));
    parameters.push_back(slot);
  }
  return parameters;
}

}  // namespace

Module read_cubin(Bytes bytes) {
  const Blame& blame = bytes.blame();
  const Elf elf(bytes);
  if (elf.machine() != Elf::kCudaMachine) blame("not_cubin", "is an ELF file for a CPU, not a cubin");
  if (elf.is_relocatable())
    blame("not_cubin", "is relocatable device code; link it, or compile without -rdc");
  const Sections sections(elf);

  std::map<std::pair<uint8_t, uint64_t>, uint32_t> by_attribute_and_symbol;
  sections.for_each_record(".nv.info", [&](uint8_t attribute, Bytes value) {
    if (attribute != kRegisterCount && attribute != kStackSize) return;
    by_attribute_and_symbol[{attribute, value.at<uint32_t>(0)}] = value.at<uint32_t>(4);
  });

  Module module{architecture_of(elf, sections, blame), {}};
  const std::vector<ElfSymbol> symbols = elf.symbols();
  for (uint64_t index = 0; index < symbols.size(); ++index) {
    const ElfSymbol& symbol = symbols[index];
    if (symbol.type != kFunctionSymbol || !(symbol.other & kEntryFlag) || symbol.section == 0) continue;
    // Each kernel has its own code section, which bounds the work that a hostile symbol table can cause.
    if (symbol.section >= elf.sections().size() || module.kernels.size() == elf.sections().size()) {
      blame("malformed", "is damaged: the kernel ", quote(symbol.name), " has no code");
    }
    KernelFacts kernel;
    kernel.symbol = symbol.name;
    kernel.parameters = parameters_of(kernel.symbol, sections, blame);
    kernel.registers = by_attribute_and_symbol[{kRegisterCount, index}];
    // Older cubins keep the count only in the code section's header.
    if (kernel.registers == 0) kernel.registers = elf.sections()[symbol.section].info >> 24;
    kernel.stack = by_attribute_and_symbol[{kStackSize, index}];
    if (const ElfSection* shared = sections.find(".nv.shared." + kernel.symbol))
      kernel.shared_memory = shared->size;
    module.kernels.push_back(std::move(kernel));
  }
  return module;
}

}  // namespace tensoracle::core
