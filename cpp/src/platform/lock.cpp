#include "platform/lock.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <set>
#include <system_error>

#include "abi/error.hpp"
#include "platform/folder.hpp"
#include "platform/process.hpp"

namespace tensoracle::core {
namespace {

// A forked child shares its parent's locks, and would keep them after the parent's death. So each child drops
// them.
class HeldLocks {
 public:
  static HeldLocks& instance() {
    static HeldLocks* const held = [] {
      ::pthread_atfork([] { instance().mutex.lock(); }, [] { instance().mutex.unlock(); }, drop_in_child);
      return new HeldLocks;
    }();
    return *held;
  }

  std::mutex mutex;
  std::set<int> descriptors;

 private:
  static void drop_in_child() {
    // The numbers stay in use, since the objects that own them will close them.
    if (const int nothing = ::open("/", O_RDONLY | O_CLOEXEC); nothing >= 0) {
      for (const int descriptor : instance().descriptors) ::dup3(nothing, descriptor, O_CLOEXEC);
      ::close(nothing);
    }
    instance().mutex.unlock();
  }
};

}  // namespace

LockResult try_lock(const File& file) {
  if (::flock(file.descriptor(), LOCK_EX | LOCK_NB) == 0) return LockResult::taken;
  return errno == EWOULDBLOCK || errno == EINTR ? LockResult::busy : LockResult::unsupported;
}

File create_file(const std::string& path, bool exclusive) {
  struct stat folder;
  const mode_t mode = ::stat(parent_of(path).c_str(), &folder) == 0 ? folder.st_mode & 0666 : 0600;
  std::string name = path;
  const int flags = O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW | (exclusive ? O_EXCL : 0);
  return File(std::move(name), ::open(path.c_str(), flags, mode));
}

LockResult LockFile::try_acquire() {
  HeldLocks& held = HeldLocks::instance();
  const std::lock_guard guard(held.mutex);
  File file = create_file(path_, false);
  // Another user's lock file can still be locked through a read-only descriptor.
  if (!file && errno == EACCES) file = File(path_, ::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW));
  const LockResult result = file ? try_lock(file) : LockResult::unsupported;
  if (result == LockResult::unsupported) {
    problem_ = text("cannot lock ", quote(path_), ": ", std::generic_category().message(errno));
    if (file) ::unlink(path_.c_str());
  }
  if (result != LockResult::taken) return result;
  // The last holder removes the file as it leaves, so this lock may be on a file that no longer has the name.
  if (!path_status(path_, Links::keep).stamp.same_file(file.stamp())) return LockResult::busy;
  owner_ = process_id();
  const std::string description = text("process ", owner_, " on host ", host_name(), "\n");
  [[maybe_unused]] const ssize_t only_for_messages =
      ::write(file.descriptor(), description.data(), description.size());
  held.descriptors.insert(file.descriptor());
  file_ = std::move(file);
  return LockResult::taken;
}

void LockFile::release() noexcept {
  if (!file_) return;
  HeldLocks& held = HeldLocks::instance();
  const std::lock_guard guard(held.mutex);
  if (owner_ == process_id()) ::unlink(path_.c_str());
  held.descriptors.erase(file_.descriptor());
  file_ = File();
}

std::string LockFile::holder() const {
  std::string line;
  guard(nullptr, [&] { line = File(path_).read_all(4096); });
  const std::string quoted = quote(line.substr(0, line.find('\n')));
  return quoted.size() > 2 ? quoted.substr(1, quoted.size() - 2) : "another process";
}

}  // namespace tensoracle::core
