#pragma once

#include <string>
#include <string_view>

#include "platform/file.hpp"

namespace tensoracle::core {

// A file that appears whole or not at all. It is written as ".<name>.<random>.tmp" beside its destination,
// and is locked meanwhile, so that a leftover of a killed writer can be told from a write in progress.
class AtomicFile {
 public:
  explicit AtomicFile(std::string destination);
  // Removes the temporary file unless commit() succeeded.
  ~AtomicFile();
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;

  void write(std::string_view bytes) { file_.write(bytes); }
  const File& file() const { return file_; }

  enum class Durability { synced, unsynced };
  // Renames the file into place. `unsynced` is for files that check themselves and cost little to lose.
  void commit(Durability durability = Durability::synced);

 private:
  std::string destination_;
  File file_;
  bool committed_ = false;
};

// The name that a temporary file of an AtomicFile was meant to get, or "" if `name` is not such a file's.
std::string destination_of_temporary(std::string_view name);

}  // namespace tensoracle::core
