// Writes the JSON that the C ABI takes, so that the headers need no JSON library.
#pragma once

#include <charconv>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "tensoracle/base.hpp"

namespace tensoracle::detail {

// As Python's repr, whatever the locale.
inline std::string number_text(double value) {
  const bool fixed = value == 0 || (std::abs(value) >= 1e-4 && std::abs(value) < 1e16);
  char digits[48];
  const auto format = fixed ? std::chars_format::fixed : std::chars_format::scientific;
  const std::string text(digits, std::to_chars(digits, digits + sizeof digits, value, format).ptr);
  return fixed && text.find('.') == text.npos ? text + ".0" : text;
}

// One step of a JSON pointer.
inline std::string pointer_to(const std::string& name) {
  std::string step = "/";
  for (const char letter : name) step += letter == '~' ? "~0" : letter == '/' ? "~1" : std::string(1, letter);
  return step;
}

class json {
 public:
  using object = std::map<std::string, json>;

  json(std::nullptr_t = nullptr) : text_("null") {}
  json(const char* value) : json(value ? json(std::string(value)) : json()) {}
  json(const std::filesystem::path& value) : json(value.native()) {}
  json(const std::string& value) : text_("\"") {
    for (const unsigned char letter : value) {
      char escape[8];
      std::snprintf(escape, sizeof escape,
                    letter < 0x20 || letter == '"' || letter == '\\' ? "\\u%04x" : "%c", letter);
      text_ += escape;
    }
    text_ += '"';
  }
  template <class T, std::enable_if_t<std::is_arithmetic_v<T>, int> = 0>
  json(T value) {
    if constexpr (std::is_same_v<T, bool>) {
      text_ = value ? "true" : "false";
    } else if constexpr (std::is_integral_v<T>) {
      text_ = std::to_string(value);
    } else {
      text_ = number_text(static_cast<double>(value));
      if (!std::isfinite(value)) throw error(TENSORACLE_INVALID_ARGUMENT, text_ + " is not a finite number");
    }
  }
  template <class T>
  json(const std::optional<T>& value) : json(value ? json(*value) : json()) {}
  template <class T>
  json(const std::vector<T>& items) : text_("[") {
    for (const T& item : items) append(json(item).text_);
    text_ += ']';
  }
  template <class T>
  json(const std::map<std::string, T>& fields) : text_("{") {
    for (const auto& [name, value] : fields) append(json(name).text_ + ':' + json(value).text_);
    text_ += '}';
  }

  const char* c_str() const { return text_.c_str(); }

 private:
  void append(const std::string& item) { text_.append(text_.size() > 1 ? "," : "").append(item); }

  std::string text_;
};

// For an option whose empty value means "not given".
template <class T>
json unless_empty(const T& value) {
  return value.empty() ? json() : json(value);
}

}  // namespace tensoracle::detail
