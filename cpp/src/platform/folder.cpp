#include "platform/folder.hpp"

#include <dirent.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <memory>

#include "platform/process.hpp"

namespace tensoracle::core {

std::vector<std::string> list_folder(const std::string& path) {
  const auto close = [](DIR* open) { ::closedir(open); };
  const std::unique_ptr<DIR, decltype(close)> folder(::opendir(expand_home(path).c_str()), close);
  if (!folder && errno == ENOENT) return {};
  if (!folder) fail_io("list", path, errno);
  std::vector<std::string> names;
  for (;;) {
    errno = 0;
    const dirent* item = ::readdir(folder.get());
    if (!item && errno != 0) fail_io("list", path, errno);
    if (!item) break;
    const std::string_view name = item->d_name;
    if (name != "." && name != "..") names.emplace_back(name);
  }
  std::sort(names.begin(), names.end());
  return names;
}

void make_folders(const std::string& path, bool inherit) {
  if (path_status(path).kind == PathKind::folder) return;
  const std::string parent = parent_of(path);
  if (parent != path) make_folders(parent);
  struct stat status;
  const mode_t mode = inherit && ::stat(parent.c_str(), &status) == 0 ? status.st_mode & 07777 : 0700;
  if (::mkdir(path.c_str(), mode) == 0) return;
  const int cause = errno;
  if (path_status(path).kind != PathKind::folder) fail_io("create the folder", path, cause);
}

bool remove_file(const std::string& path) {
  if (::unlink(path.c_str()) == 0) return true;
  if (errno != ENOENT) fail_io("remove", path, errno);
  return false;
}

std::string expand_home(const std::string& path) {
  if (!starts_with(path, "~")) return path;
  const size_t end = std::min(path.find('/'), path.size());
  const std::string home = home_folder(path.substr(1, end - 1));
  return home.empty() ? path : home + path.substr(end);
}

bool is_writable(const std::string& path) { return ::access(path.c_str(), W_OK) == 0; }

std::string absolute_path(const std::string& path) {
  std::filesystem::path absolute;
  // ".." is kept: dropping it with the name before it would be wrong after a link.
  for (const auto& part : std::filesystem::absolute(path.empty() ? "." : expand_home(path))) {
    if (!part.empty() && part != ".") absolute /= part;
  }
  return absolute;
}

std::string parent_of(const std::string& path) {
  const std::string parent = std::filesystem::path(path).parent_path();
  return parent.empty() ? "." : parent;
}

std::string name_of(const std::string& path) { return std::filesystem::path(path).filename(); }

}  // namespace tensoracle::core
