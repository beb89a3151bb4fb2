// GPU architectures, and which code runs on which GPU.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tensoracle::core {

struct Architecture {
  int capability = 0;  // 90 for compute capability 9.0
  char suffix = 0;     // 'a': that capability only; 'f': its family
  bool ptx = false;

  // "sm90", "sm90a", or for PTX "compute90".
  std::string name() const;
  static std::optional<Architecture> parse(std::string_view name);

  // 0 if this code cannot run on a GPU of that capability; otherwise higher is better.
  int fit(int gpu) const;
};

// A fatbin has several: "sm80+sm90+compute90".
std::string architecture_names(const std::vector<Architecture>& architectures);

}  // namespace tensoracle::core
