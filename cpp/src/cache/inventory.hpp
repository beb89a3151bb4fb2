// What a cache folder holds. store/layout.hpp describes the names.
#pragma once

#include <string>
#include <vector>

#include "platform/folder.hpp"
#include "store/layout.hpp"

namespace tensoracle::core {

enum class CacheFileKind { entry, side_file, timings, plugin, digest, lock, temporary, unknown };

struct CacheFile {
  std::string file;  // within the cache folder
  CacheFileKind kind = CacheFileKind::unknown;
  // The key that the name holds, or a plugin library's digest; else empty.
  std::string id;
  PathStatus status;
};

// Goes by the name alone.
CacheFile classify_cache_file(const std::string& file);

// Everything in `<cache>/<part>`, sorted by name.
std::vector<CacheFile> scan_cache_part(const std::string& cache, const std::string& part, Links links);

struct ListedEntry {
  CacheFile engine;
  std::vector<CacheFile> side_files;
  // From the file's name if the header cannot be read.
  std::string name;
  Json backend, target, platform;
  // Which of a generator's entries it is; else null.
  Json part;
  // One of the many that a pipeline has under one name.
  bool in_pipeline = false;
  int64_t built = 0;
  // Of the weights, plugin libraries and graph files.
  std::vector<std::string> digests;
  std::string problem;
  // The header may be sound, although this process cannot read it.
  bool opaque = false;

  uint64_t size() const;
};

// Reads the header of each engine among `files`, and gives it its side files. Sorted by file name.
std::vector<ListedEntry> read_entries(const std::string& cache, const std::vector<CacheFile>& files);

// The options of a function of tensoracle/c/cache.h.
Json parse_cache_options(const char* options);

inline double last_use_of(const CacheFile& file) {
  return static_cast<double>(file.status.stamp.modified) / 1e9;
}

}  // namespace tensoracle::core
