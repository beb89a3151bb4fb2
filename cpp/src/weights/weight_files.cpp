#include "weights/weight_files.hpp"

#include <algorithm>

#include "abi/error.hpp"
#include "platform/folder.hpp"
#include "weights/model_folder.hpp"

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
  for (auto& [shard, tensors] : read_index(path)) {
    const std::string shard_path = parent_of(path) + "/" + shard;
    if (path_status(shard_path).kind == PathKind::missing) {
      fail(TENSORACLE_FILE_NOT_FOUND, "the index ", quote(path), " names the shard ", quote(shard),
           ", which is missing.");
    }
    add_file(shard_path, std::move(tensors), files);
  }
}

void add_named(const std::string& path, std::vector<WeightFile>& files) {
  if (ends_with(path, ".json")) return add_index(path, files);
  add_file(path, {}, files);
}

}  // namespace

void fail_changed(const std::string& path) {
  throw Error(
      TENSORACLE_BAD_WEIGHTS,
      text(quote(path), " changed while it was in use, so nothing was saved. Try again once it is complete."),
      "changed");
}

std::vector<WeightFile> find_weight_files(const std::vector<std::string>& paths, const std::string& variant) {
  std::vector<WeightFile> files;
  for (const std::string& path : paths) {
    if (path.empty()) fail(TENSORACLE_INVALID_ARGUMENT, "a weights path is empty");
    if (path_status(path).kind == PathKind::folder) {
      for (const std::string& name : choose_from_folder(path, variant)) add_named(path + "/" + name, files);
    } else {
      add_named(path, files);
    }
  }
  return files;
}

}  // namespace tensoracle::core
