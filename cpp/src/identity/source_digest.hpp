// The digest of a file that an engine is built from, remembered so that an unchanged file is not read again.
#pragma once

#include <string>

#include "platform/file.hpp"
#include "store/layout.hpp"

namespace tensoracle::core {

// A change within this time of the last one may leave the same timestamps, on the coarsest file systems in
// use.
inline constexpr int64_t kSettlingNanoseconds = 2'000'000'000;

// It does not keep the file open: a model may have more files than a process may have descriptors.
class SourceDigest {
 public:
  SourceDigest(const File& file, const CacheLocation& cache);

  const std::string& digest() const { return digest_; }
  const std::string& path() const { return path_; }
  const FileStamp& stamp() const { return stamp_; }

  // Throws unless the path still names the file that was hashed, with the same content.
  void check_unchanged(const CacheLocation& cache) const;

 private:
  std::string path_;
  FileStamp stamp_;
  bool settled_;
  std::string digest_;
};

}  // namespace tensoracle::core
