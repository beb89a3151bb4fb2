#include "cubin/architecture.hpp"

#include "abi/error.hpp"
#include "platform/folder.hpp"

namespace tensoracle::core {

std::string Architecture::name() const {
  return text(ptx ? "compute" : "sm", capability, std::string(suffix ? 1 : 0, suffix));
}

std::optional<Architecture> Architecture::parse(std::string_view name) {
  Architecture parsed;
  parsed.ptx = starts_with(name, "compute");
  if (!parsed.ptx && !starts_with(name, "sm")) return std::nullopt;
  name.remove_prefix(parsed.ptx ? 7 : 2);
  if (starts_with(name, "_")) name.remove_prefix(1);
  if (ends_with(name, "a") || ends_with(name, "f")) {
    parsed.suffix = name.back();
    name.remove_suffix(1);
  }
  if (name.size() < 2 || name.size() > 3 || name[0] == '0') return std::nullopt;
  for (const char digit : name) {
    if (digit < '0' || digit > '9') return std::nullopt;
    parsed.capability = parsed.capability * 10 + (digit - '0');
  }
  return parsed;
}

int Architecture::fit(int gpu) const {
  // Binary compatibility does not reach from an integrated GPU (Orin) to the discrete ones numbered after it.
  const bool exact_only = suffix == 'a' || (!ptx && capability == 87);
  const bool same_major_only = !ptx || suffix == 'f';
  if (capability > gpu || (exact_only && capability != gpu)) return 0;
  if (same_major_only && capability / 10 != gpu / 10) return 0;
  // Any machine code beats any PTX, which has to be compiled first.
  return (ptx ? 0 : 10'000) + capability * 3 + (suffix == 'a' ? 2 : suffix == 'f' ? 1 : 0);
}

std::string architecture_names(const std::vector<Architecture>& architectures) {
  std::string names;
  for (const Architecture& architecture : architectures)
    names += (names.empty() ? "" : "+") + architecture.name();
  return names;
}

}  // namespace tensoracle::core
