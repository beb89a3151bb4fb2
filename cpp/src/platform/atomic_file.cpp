#include "platform/atomic_file.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <random>

#include "abi/error.hpp"
#include "digest/sha256.hpp"
#include "platform/folder.hpp"
#include "platform/lock.hpp"

namespace tensoracle::core {
namespace {

constexpr size_t kRandomDigits = 16;
constexpr std::string_view kTemporarySuffix = ".tmp";

std::string temporary_path(const std::string& destination) {
  std::random_device random;
  char digits[kRandomDigits + 1];
  std::snprintf(digits, sizeof digits, "%08x%08x", random(), random());
  return text(parent_of(destination), "/.", name_of(destination), ".", digits, kTemporarySuffix);
}

}  // namespace

AtomicFile::AtomicFile(std::string destination) : destination_(std::move(destination)) {
  file_ = create_file(temporary_path(destination_), true);
  if (!file_) fail_io("create", destination_, errno);
  try_lock(file_);
}

AtomicFile::~AtomicFile() {
  if (!committed_) ::unlink(file_.path().c_str());
}

void AtomicFile::commit(Durability durability) {
  const bool synced = durability == Durability::synced;
  if (synced && ::fsync(file_.descriptor()) != 0 && errno != EINVAL) fail_io("sync", destination_, errno);
  if (::rename(file_.path().c_str(), destination_.c_str()) != 0) fail_io("replace", destination_, errno);
  committed_ = true;
  if (!synced) return;
  // If this fails, a power cut can undo the rename, which costs a rebuild and no more.
  const File folder("", ::open(parent_of(destination_).c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (folder) ::fsync(folder.descriptor());
}

std::string destination_of_temporary(std::string_view name) {
  const size_t tail = 1 + kRandomDigits + kTemporarySuffix.size();
  if (name.size() <= tail + 1 || name.front() != '.' || !ends_with(name, kTemporarySuffix)) return "";
  const std::string_view random = name.substr(name.size() - tail, 1 + kRandomDigits);
  if (random.front() != '.' || !is_hex(random.substr(1))) return "";
  return std::string(name.substr(1, name.size() - tail - 1));
}

}  // namespace tensoracle::core
