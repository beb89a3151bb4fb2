// From the paths that a user names to the safetensors files behind them.
#pragma once

#include <string>
#include <vector>

#include "platform/file.hpp"

namespace tensoracle::core {

struct WeightFile {
  std::string path;
  // The path must still name this file when it is mapped.
  FileStamp stamp;
  // The tensors that a sharded index promises to be in it.
  std::vector<std::string> promised;
};

// Each file once, however often it is named. It leaves none open. `variant` applies to folders.
std::vector<WeightFile> find_weight_files(const std::vector<std::string>& paths,
                                          const std::string& variant = "");

[[noreturn]] void fail_changed(const std::string& path);

}  // namespace tensoracle::core
