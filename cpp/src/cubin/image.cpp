#include "cubin/image.hpp"

#include "elf/elf.hpp"
#include "platform/folder.hpp"

namespace tensoracle::core {
namespace {

// fatbin := magic:4 version:2 header_size:2 body_size:8 member*
// member := kind:2 _:2 header_size:4 payload_size:8 _:12 capability:4 _:8 flags:8 ... payload
constexpr std::string_view kFatbinMagic = "\x50\xed\x55\xba";
constexpr uint16_t kPtxMember = 1, kCubinMember = 2;
constexpr uint64_t kSmallestMemberHeader = 48;
constexpr uint64_t kCompressed = 0xf000, kArchitectureSpecific = 1 << 20, kFamilySpecific = 1 << 21;

std::vector<Module> read_fatbin(Bytes file) {
  const Bytes body = file.part(file.at<uint16_t>(6), file.at<uint64_t>(8));
  std::vector<Module> modules;
  for (uint64_t at = 0; at < body.size();) {
    const Bytes header = body.part(at, body.at<uint32_t>(at + 4));
    if (header.size() < kSmallestMemberHeader)
      file.blame()("malformed", "is damaged: a member has no header");
    const Bytes payload = body.part(at + header.size(), header.at<uint64_t>(8));
    at += header.size() + payload.size();

    const auto kind = header.at<uint16_t>(0);
    if (kind != kPtxMember && kind != kCubinMember) continue;
    const auto flags = header.at<uint64_t>(40);
    const auto capability = header.at<uint32_t>(28);
    if (capability < 10 || capability > 999) file.blame()("malformed", "is damaged: a member names no GPU");
    if (flags & kCompressed) {
      const char suffix = flags & kArchitectureSpecific ? 'a' : flags & kFamilySpecific ? 'f' : 0;
      modules.push_back({{static_cast<int>(capability), suffix, kind == kPtxMember}, {}, true});
    } else {
      modules.push_back(kind == kPtxMember ? read_ptx(payload) : read_cubin(payload));
    }
  }
  if (modules.empty()) file.blame()("malformed", "is a fatbin with neither a cubin nor PTX in it");
  return modules;
}

}  // namespace

std::vector<Architecture> Image::architectures() const {
  std::vector<Architecture> all;
  for (const Module& module : modules) all.push_back(module.architecture);
  return all;
}

Image read_image(Bytes bytes) {
  if (Elf::has_magic(bytes.view())) return {"cubin", {read_cubin(bytes)}};
  if (starts_with(bytes.view(), kFatbinMagic)) return {"fatbin", read_fatbin(bytes)};
  return {"ptx", {read_ptx(bytes)}};
}

}  // namespace tensoracle::core
