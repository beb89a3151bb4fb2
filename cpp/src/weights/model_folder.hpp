// Which files of a model's folder are its weights. Where transformers or diffusers would choose, this
// chooses as they do.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace tensoracle::core {

// The tensors that a sharded index puts in each of its shards, whose names are relative to its folder.
std::map<std::string, std::vector<std::string>> read_index(const std::string& path);

// The names of one index, or of safetensors files. `variant` is a word such as "fp16", or "". It warns when
// it passes over a second checkpoint.
std::vector<std::string> choose_from_folder(const std::string& folder, const std::string& variant);

}  // namespace tensoracle::core
