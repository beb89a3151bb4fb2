#include "weights/weight_files.hpp"

#include <algorithm>
#include <map>

#include "abi/json.hpp"
#include "platform/folder.hpp"
#include "weights/safetensors.hpp"

namespace tensoracle::core {
namespace {

void add_file(const std::string& path, std::vector<std::string> promised, std::vector<WeightFile>& files) {
  const File file(absolute_path(path));
  const FileStamp stamp = file.stamp();
  const auto same = [&](const WeightFile& other) { return other.stamp.same_file(stamp); };
  if (std::none_of(files.begin(), files.end(), same))
    files.push_back({file.path(), stamp, std::move(promised)});
}

void add_index(const std::string& path, std::vector<WeightFile>& files) {
  const std::string what = "the index " + quote(path);
  const Json index = parse_json(File(path).read_all(kMaxSafetensorsHeader), TENSORACLE_BAD_WEIGHTS, what);
  std::map<std::string, std::vector<std::string>> shards;
  read_json(TENSORACLE_BAD_WEIGHTS, what, [&] {
    for (const auto& [tensor, shard] : index.at("weight_map").get_ref<const Json::object_t&>()) {
      shards[shard.get<std::string>()].push_back(tensor);
    }
  });
  if (shards.empty()) throw Error(TENSORACLE_BAD_WEIGHTS, what + " names no shard.", "index");
  for (auto& [shard, tensors] : shards) {
    if (starts_with(shard, "/") || ("/" + shard + "/").find("/../") != shard.npos ||
        shard.find('\0') != shard.npos) {
      throw Error(TENSORACLE_BAD_WEIGHTS,
                  text(what, " names the shard ", quote(shard), ", outside its folder."), "index");
    }
    const std::string shard_path = parent_of(path) + "/" + shard;
    if (path_status(shard_path).kind == PathKind::missing) {
      fail(TENSORACLE_FILE_NOT_FOUND, what, " names the shard ", quote(shard), ", which is missing.");
    }
    add_file(shard_path, std::move(tensors), files);
  }
}

void add_folder(const std::string& folder, std::vector<WeightFile>& files) {
  std::vector<std::string> indexes, plain;
  bool checkpoints = false;
  for (const std::string& name : list_folder(folder)) {
    if (name.front() == '.') continue;
    if (ends_with(name, ".index.json") && name.find(".safetensors") != name.npos) indexes.push_back(name);
    if (ends_with(name, ".safetensors")) plain.push_back(name);
    for (const char* suffix : {".bin", ".pt", ".pth", ".ckpt"})
      checkpoints = checkpoints || ends_with(name, suffix);
  }
  if (indexes.size() > 1) {
    throw Error(
        TENSORACLE_BAD_WEIGHTS,
        text(quote(folder), " has several indexes (", format_names(indexes), "). Name the one to use."),
        "index");
  }
  if (indexes.size() == 1) return add_index(folder + "/" + indexes.front(), files);
  if (plain.empty()) {
    fail(TENSORACLE_FILE_NOT_FOUND, quote(folder), " has no .safetensors file.",
         checkpoints ? " Convert its PyTorch checkpoint with `tensoracle convert`." : "");
  }
  for (const std::string& name : plain) add_file(folder + "/" + name, {}, files);
}

}  // namespace

void fail_changed(const std::string& path) {
  throw Error(
      TENSORACLE_BAD_WEIGHTS,
      text(quote(path), " changed while it was in use, so nothing was saved. Try again once it is complete."),
      "changed");
}

std::vector<WeightFile> find_weight_files(const std::vector<std::string>& paths) {
  std::vector<WeightFile> files;
  for (const std::string& path : paths) {
    if (path.empty()) fail(TENSORACLE_INVALID_ARGUMENT, "a weights path is empty");
    if (path_status(path).kind == PathKind::folder) {
      add_folder(path, files);
    } else if (ends_with(path, ".json")) {
      add_index(path, files);
    } else {
      add_file(path, {}, files);
    }
  }
  return files;
}

}  // namespace tensoracle::core
