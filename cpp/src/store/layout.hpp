// Where things are in a cache folder:
//
//   engines/<stem>.engine          stem = <slug>.<key>, and the slug is the name, made safe for a file
//   engines/<stem>.<tag>.kernels   TensorRT-RTX's kernels; the tag stands for GPU kind, driver and TF32 state
//   engines/<stem>.<tag>.check     the verdict of the entry's samples there
//   engines/<stem>.<tag>.adoption  what an entry of an earlier release was found to hold
//   locks/<key>.lock               while an entry is being built
//   digests/<device>-<inode>       a remembered file digest
//   timings/<tag>.timings          TensorRT's timing cache
//   plugins/<digest>.so            plugin libraries that came with imported entries
//
// A file in any of them is written as an AtomicFile.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "abi/json.hpp"

namespace tensoracle::core {

inline constexpr size_t kKeyDigits = 64, kTagDigits = 16;

struct CacheLocation {
  std::string folder;
  // Read-only caches, searched before `folder`.
  std::vector<std::string> layers;

  std::vector<std::string> search_order() const;
};

// From "cache_dir" and "cache_layers" of `options`, else from the environment.
CacheLocation locate_cache(const Json& options);

// Creates `<cache>/<part>` if need be, and returns it.
std::string make_cache_folder(const std::string& cache, const char* part);

std::string slug_of(std::string_view name);
std::string entry_path(const std::string& cache, std::string_view name, const std::string& key);

// The parts of a name in engines/.
struct EntryFileName {
  std::string slug, key;
  std::string tag;   // empty for the engine itself
  std::string kind;  // "engine", "kernels", "check" or "adoption"
};
std::optional<EntryFileName> parse_entry_file_name(std::string_view name);

// A short digest of what a side file is valid for.
std::string tag_of(const Json& conditions);

}  // namespace tensoracle::core
