// Advisory locks that die with their owner. They exclude other threads as well as other processes.
#pragma once

#include <string>

#include "platform/file.hpp"

namespace tensoracle::core {

enum class LockResult { taken, busy, unsupported };

// Locks an open file until it is closed. Never blocks.
LockResult try_lock(const File& file);

// Creates a file, with the read and write permissions of its folder. Without `exclusive` it may exist
// already. The result is empty, with errno set, on failure.
File create_file(const std::string& path, bool exclusive);

// A lock on a name. The file exists only while someone holds it, or after its holder was killed.
class LockFile {
 public:
  explicit LockFile(std::string path) : path_(std::move(path)) {}
  ~LockFile() { release(); }
  LockFile(const LockFile&) = delete;
  LockFile& operator=(const LockFile&) = delete;

  // `unsupported` covers every reason for which this process can never have the lock; see problem().
  LockResult try_acquire();
  void release() noexcept;
  const std::string& problem() const { return problem_; }

  // Who holds the lock, as the holder wrote it: "process 41 on host gpu-3".
  std::string holder() const;

 private:
  std::string path_, problem_;
  File file_;
  int64_t owner_ = 0;
};

}  // namespace tensoracle::core
