#include "platform/file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "abi/error.hpp"
#include "platform/folder.hpp"

namespace tensoracle::core {
namespace {

PathStatus status_from(const struct stat& status) {
  const auto nanoseconds = [](const timespec& time) {
    return static_cast<int64_t>(static_cast<uint64_t>(time.tv_sec) * 1'000'000'000u +
                                static_cast<uint64_t>(time.tv_nsec));
  };
  return {S_ISREG(status.st_mode)   ? PathKind::file
          : S_ISDIR(status.st_mode) ? PathKind::folder
          : S_ISLNK(status.st_mode) ? PathKind::link
                                    : PathKind::other,
          {status.st_dev, status.st_ino, static_cast<uint64_t>(status.st_size), nanoseconds(status.st_mtim),
           nanoseconds(status.st_ctim)}};
}

PathStatus status_of(const File& file) {
  struct stat status;
  if (::fstat(file.descriptor(), &status) != 0) fail_io("inspect", file.path(), errno);
  return status_from(status);
}

}  // namespace

void fail_io(const char* operation, const std::string& path, int error_number) {
  const bool missing = error_number == ENOENT || error_number == ENOTDIR;
  const bool denied = error_number == EACCES || error_number == EPERM || error_number == EROFS;
  const bool full = error_number == ENOSPC || error_number == EDQUOT;
  throw Error(
      missing ? TENSORACLE_FILE_NOT_FOUND : TENSORACLE_IO_ERROR,
      text("cannot ", operation, " ", quote(path), ": ", std::generic_category().message(error_number)),
      denied ? "denied"
      : full ? "disk_full"
             : "");
}

PathStatus path_status(const std::string& path, Links links) {
  struct stat status;
  const std::string full = expand_home(path);
  const int result = links == Links::follow ? ::stat(full.c_str(), &status) : ::lstat(full.c_str(), &status);
  if (result == 0) return status_from(status);
  if (errno != ENOENT && errno != ENOTDIR) fail_io("inspect", path, errno);
  return {};
}

File::File(std::string path) : File(expand_home(path), -1) {
  descriptor_ = ::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor_ < 0) fail_io("open", path_, errno);
  const PathKind kind = status_of(*this).kind;
  if (kind == PathKind::folder) fail_io("read", path_, EISDIR);
  if (kind != PathKind::file) fail(TENSORACLE_IO_ERROR, "cannot read ", quote(path_), ": not a regular file");
}

File& File::operator=(File&& other) noexcept {
  std::swap(path_, other.path_);
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

FileStamp File::stamp() const { return status_of(*this).stamp; }

void File::read(uint64_t offset, void* destination, size_t size) const {
  for (size_t done = 0; done < size;) {
    const ssize_t count = ::pread(descriptor_, static_cast<char*>(destination) + done, size - done,
                                  static_cast<off_t>(offset + done));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_io("read", path_, errno);
    if (count == 0) fail(TENSORACLE_IO_ERROR, "cannot read ", quote(path_), ": it shrank while it was read");
    done += static_cast<size_t>(count);
  }
}

std::string File::read_all(uint64_t limit) const {
  const uint64_t size = stamp().size;
  if (size > limit) {
    throw Error(TENSORACLE_IO_ERROR, text(quote(path_), " has ", size, " bytes; the limit is ", limit),
                "limit");
  }
  std::string content(size, '\0');
  read(0, content.data(), content.size());
  return content;
}

void File::write(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_io("write", path_, errno);
    bytes.remove_prefix(static_cast<size_t>(count));
  }
}

bool File::touch() const noexcept { return ::futimens(descriptor_, nullptr) == 0; }

Mapping::Mapping(const File& file) {
  const uint64_t size = file.stamp().size;
  if (size == 0) return;
  void* address = ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.descriptor(), 0);
  if (address == MAP_FAILED) fail_io("map", file.path(), errno);
  bytes_ = {static_cast<const char*>(address), size};
}

Mapping& Mapping::operator=(Mapping&& other) noexcept {
  std::swap(bytes_, other.bytes_);
  return *this;
}

Mapping::~Mapping() {
  if (!bytes_.empty()) ::munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

void Mapping::prefault([[maybe_unused]] std::string_view part) noexcept {
#ifdef MADV_POPULATE_READ
  const auto start = reinterpret_cast<uintptr_t>(part.data());
  const uintptr_t slack = start % static_cast<uintptr_t>(::sysconf(_SC_PAGESIZE));
  ::madvise(reinterpret_cast<void*>(start - slack), part.size() + slack, MADV_POPULATE_READ);
#endif
}

void Mapping::release_pages() const noexcept {
  if (!bytes_.empty()) ::madvise(const_cast<char*>(bytes_.data()), bytes_.size(), MADV_DONTNEED);
}

}  // namespace tensoracle::core
