#include "signature/patterns.hpp"

namespace tensoracle::core {

std::optional<std::vector<std::string>> match_pattern(std::string_view pattern, std::string_view name) {
  std::vector<std::string> parts;
  size_t star = pattern.find('*');
  if (star == pattern.npos) return pattern == name ? std::optional(parts) : std::nullopt;
  if (name.substr(0, star) != pattern.substr(0, star)) return std::nullopt;
  name.remove_prefix(star);
  while (star != pattern.npos) {
    pattern.remove_prefix(star + 1);
    star = pattern.find('*');
    const std::string_view literal = pattern.substr(0, star);
    const bool last = star == pattern.npos;
    const size_t found = last ? name.rfind(literal) : name.find(literal);
    if (found == name.npos || (last && found + literal.size() != name.size())) return std::nullopt;
    parts.emplace_back(name.substr(0, found));
    name.remove_prefix(found + literal.size());
  }
  return parts;
}

std::string fill_pattern(std::string_view pattern, const std::vector<std::string>& parts) {
  std::string filled;
  size_t next = 0;
  for (const char letter : pattern) filled += letter == '*' ? parts.at(next++) : std::string(1, letter);
  return filled;
}

std::optional<std::string> best_pattern(const std::vector<std::string>& patterns, std::string_view name) {
  std::optional<std::string> best;
  for (const std::string& pattern : patterns) {
    if (pattern == name) return pattern;
    if (!match_pattern(pattern, name)) continue;
    if (!best || (pattern.size() == best->size() ? pattern < *best : pattern.size() > best->size()))
      best = pattern;
  }
  return best;
}

}  // namespace tensoracle::core
