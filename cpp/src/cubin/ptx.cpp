// Only the target and the kernels' parameter lists are read:
//
//   .target sm_80
//   .entry name ( .param [.align N] .type [.ptr [.space] [.align N]] name [ "[" N "]" ], ... )
#include <algorithm>
#include <charconv>

#include "cubin/image.hpp"

namespace tensoracle::core {
namespace {

class Tokens {
 public:
  explicit Tokens(std::string_view source) : rest_(source.substr(0, source.find('\0'))) {}

  // A word, a directive or one punctuation mark. Comments and strings are skipped. Empty at the end.
  std::string_view next() {
    while (!rest_.empty()) {
      if (skip("//", "\n") || skip("/*", "*/") || skip("\"", "\"")) continue;
      size_t length = 1;
      if (in_word(rest_[0]) || rest_[0] == '.') {
        while (length < rest_.size() && in_word(rest_[length])) ++length;
      }
      const std::string_view token = rest_.substr(0, length);
      rest_.remove_prefix(length);
      if (static_cast<unsigned char>(token[0]) > ' ') return token;
    }
    return {};
  }

 private:
  static bool in_word(char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_' ||
           c == '$' || c == '%';
  }

  bool skip(std::string_view opening, std::string_view closing) {
    if (rest_.substr(0, opening.size()) != opening) return false;
    const size_t end = rest_.find(closing, opening.size());
    rest_.remove_prefix(end == std::string_view::npos ? rest_.size() : end + closing.size());
    return true;
  }

  std::string_view rest_;
};

// 0 unless the whole token is a number that a parameter list could hold.
uint64_t number(std::string_view token) {
  uint16_t value = 0;
  const char* end = token.data() + token.size();
  return std::from_chars(token.data(), end, value).ptr == end ? value : 0;
}

std::vector<ParameterSlot> read_parameters(Tokens& tokens, const Blame& blame) {
  std::vector<ParameterSlot> parameters;
  ParameterSlot slot;
  uint64_t alignment = 0, end = 0;
  for (std::string_view token = tokens.next(); token != ")" || slot.size; token = tokens.next()) {
    if (token.empty()) blame("truncated", "is truncated inside a kernel's parameters");
    if (token == "," || token == ")") {
      if (slot.size == 0 || alignment == 0) blame("malformed", "has a kernel parameter of no known type");
      slot.offset = (end + alignment - 1) / alignment * alignment;
      end = slot.offset + slot.size;
      parameters.push_back(slot);
      slot = {};
      alignment = 0;
      if (token == ")") break;
    } else if (token == ".align" && slot.size == 0) {  // after the type, it would describe what is pointed to
      alignment = number(tokens.next());
    } else if (token == "[") {
      slot = {0, std::min<uint64_t>(slot.size * number(tokens.next()), 1 << 20)};
    } else if (token.size() > 2 && token[0] == '.' && number(token.substr(2)) >= 8) {
      slot.size = number(token.substr(2)) / 8;
      alignment = std::max(alignment, slot.size);
      if (token[1] == 'f') slot.holds = ParameterSlot::Holds::real;
      if (token[1] == 'u' || token[1] == 's') slot.holds = ParameterSlot::Holds::integer;
    }
  }
  return parameters;
}

}  // namespace

Module read_ptx(Bytes bytes) {
  const Blame& blame = bytes.blame();
  Tokens tokens(bytes.view());
  if (tokens.next() != ".version") blame("not_cubin", "is not a cubin, a fatbin or PTX");
  Module module;
  for (std::string_view token = tokens.next(); !token.empty(); token = tokens.next()) {
    if (token == ".target") {
      module.architecture = Architecture::parse(tokens.next()).value_or(Architecture());
    } else if (token == ".entry") {
      KernelFacts& kernel = module.kernels.emplace_back();
      kernel.symbol = tokens.next();
      if (tokens.next() == "(") kernel.parameters = read_parameters(tokens, blame);
    }
  }
  if (module.architecture.capability == 0) blame("malformed", "is PTX that names no GPU architecture");
  module.architecture.ptx = true;
  return module;
}

}  // namespace tensoracle::core
