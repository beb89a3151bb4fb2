// Patterns of tensor names, in which `*` is any text.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace tensoracle::core {

// What each `*` stands for in `name`; nothing if it does not match.
std::optional<std::vector<std::string>> match_pattern(std::string_view pattern, std::string_view name);

// `pattern` with each `*` replaced by the next of `parts`, which has one for each.
std::string fill_pattern(std::string_view pattern, const std::vector<std::string>& parts);

// `name` itself if it is among `patterns`, else the longest that matches it, and of those the first by its
// bytes. Their order does not count, as it does not in a key.
std::optional<std::string> best_pattern(const std::vector<std::string>& patterns, std::string_view name);

}  // namespace tensoracle::core
