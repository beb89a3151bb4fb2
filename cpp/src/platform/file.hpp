// Open files and mappings. Every failure names the operation, the path and the cause.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace tensoracle::core {

// Throws errno's meaning: "cannot <operation> '<path>': <cause>".
[[noreturn]] void fail_io(const char* operation, const std::string& path, int error_number);

// What changes whenever a file's content does. Times are nanoseconds since 1970.
struct FileStamp {
  uint64_t device = 0, inode = 0, size = 0;
  int64_t modified = 0, changed = 0;

  bool same_file(const FileStamp& other) const { return device == other.device && inode == other.inode; }
  bool operator==(const FileStamp& other) const {
    return same_file(other) && size == other.size && modified == other.modified && changed == other.changed;
  }
  bool operator!=(const FileStamp& other) const { return !(*this == other); }
};

class File {
 public:
  File() = default;
  // Opens a regular file for reading. A folder, a pipe or a device is refused without blocking.
  explicit File(std::string path);
  // Adopts a descriptor.
  File(std::string path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}
  File(File&& other) noexcept { *this = std::move(other); }
  File& operator=(File&& other) noexcept;
  ~File();

  explicit operator bool() const { return descriptor_ >= 0; }
  const std::string& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  FileStamp stamp() const;
  // The same open file, under another name in messages.
  File shown_as(std::string name) && {
    path_ = std::move(name);
    return std::move(*this);
  }

  // Reads exactly `size` bytes. Safe from several threads.
  void read(uint64_t offset, void* destination, size_t size) const;
  // The whole file, which is refused if it is longer than `limit`.
  std::string read_all(uint64_t limit) const;
  void write(std::string_view bytes);
  // Sets the modification time to now. False if that is not allowed.
  bool touch() const noexcept;

 private:
  std::string path_;
  int descriptor_ = -1;
};

// A whole file, mapped read-only. It stays valid after the file is closed, renamed or removed.
class Mapping {
 public:
  Mapping() = default;
  explicit Mapping(const File& file);
  Mapping(Mapping&& other) noexcept { *this = std::move(other); }
  Mapping& operator=(Mapping&& other) noexcept;
  ~Mapping();

  std::string_view bytes() const { return bytes_; }
  // Maps the pages under `part` in one call instead of one fault at a time.
  static void prefault(std::string_view part) noexcept;
  // Takes the pages out of this process. They come back if they are read again.
  void release_pages() const noexcept;

 private:
  std::string_view bytes_;
};

}  // namespace tensoracle::core
