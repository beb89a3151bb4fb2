// Bounds-checked reading of untrusted little-endian bytes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "abi/error.hpp"

namespace tensoracle::core {

// Whom to blame for bad bytes: `what` is a phrase such as "'scale.cubin'".
struct Blame {
  tensoracle_status status;
  std::string what;

  template <class... Parts>
  [[noreturn]] void operator()(const char* kind, const Parts&... parts) const {
    throw Error(status, text(what, " ", parts...), kind);
  }
};

// A view whose every read is checked. The bytes and the blame must outlive it.
class Bytes {
 public:
  Bytes(std::string_view bytes, const Blame& blame) : bytes_(bytes), blame_(&blame) {}

  std::string_view view() const { return bytes_; }
  size_t size() const { return bytes_.size(); }
  const Blame& blame() const { return *blame_; }

  Bytes part(uint64_t offset, uint64_t length) const {
    if (offset > size() || length > size() - offset) {
      blame()("truncated", "is truncated or damaged: it refers to ", length, " bytes at offset ", offset,
              " of a part that has ", size());
    }
    return {bytes_.substr(offset, length), blame()};
  }

  template <class Integer>
  Integer at(uint64_t offset) const {
    const std::string_view field = part(offset, sizeof(Integer)).view();
    uint64_t value = 0;
    for (size_t index = sizeof(Integer); index-- > 0;)
      value = value << 8 | static_cast<uint8_t>(field[index]);
    return static_cast<Integer>(value);
  }

  // The limit keeps a table of overlapping names from costing quadratic time.
  std::string_view name_at(uint64_t offset) const {
    constexpr size_t longest = 1 << 16;
    const std::string_view rest = offset < size() ? bytes_.substr(offset, longest) : std::string_view();
    const size_t end = rest.find('\0');
    if (end == std::string_view::npos) blame()("malformed", "is damaged: a name in it has no end");
    return rest.substr(0, end);
  }

 private:
  std::string_view bytes_;
  const Blame* blame_;
};

}  // namespace tensoracle::core
