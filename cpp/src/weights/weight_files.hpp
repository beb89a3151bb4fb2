// From the paths that a user names to the safetensors files behind them.
#pragma once

#include <string>
#include <vector>

#include "platform/file.hpp"

namespace tensoracle::core {

struct WeightFile {
  File file;
  // The tensors that a sharded index promises to be in it.
  std::vector<std::string> promised;
};

// Opens each file once, however often it is named. Reads no weights file, only indexes.
std::vector<WeightFile> open_weight_files(const std::vector<std::string>& paths);

}  // namespace tensoracle::core
