// Paths and folders. File, path_status and absolute_path, which callers' paths meet first, expand "~".
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "platform/file.hpp"

namespace tensoracle::core {

enum class PathKind { missing, file, folder, link, other };
enum class Links { follow, keep };

struct PathStatus {
  PathKind kind = PathKind::missing;
  FileStamp stamp;
};

PathStatus path_status(const std::string& path, Links links = Links::follow);

// The names in a folder, sorted. A missing folder has none.
std::vector<std::string> list_folder(const std::string& path);

// Creates a folder and its parents. A new folder is private to the user, unless it is made inside a folder
// for which `inherit` is set: then it gets that folder's permissions, so that a cache shared on purpose stays
// shared.
void make_folders(const std::string& path, bool inherit = false);

// Removes a file or a link, never what a link points to. False if it was not there.
bool remove_file(const std::string& path);

// Replaces a leading "~" or "~user", which a Dockerfile's ENV and a service file leave as it is.
std::string expand_home(const std::string& path);

bool is_writable(const std::string& path);
std::string absolute_path(const std::string& path);
std::string parent_of(const std::string& path);
std::string name_of(const std::string& path);

inline bool starts_with(std::string_view whole, std::string_view start) {
  return whole.substr(0, start.size()) == start;
}
inline bool ends_with(std::string_view whole, std::string_view end) {
  return whole.size() >= end.size() && whole.substr(whole.size() - end.size()) == end;
}

}  // namespace tensoracle::core
