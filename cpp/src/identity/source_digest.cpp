#include "identity/source_digest.hpp"

#include "digest/content_digest.hpp"
#include "digest/crc32c.hpp"
#include "platform/atomic_file.hpp"
#include "platform/folder.hpp"
#include "platform/process.hpp"
#include "weights/weight_files.hpp"

namespace tensoracle::core {
namespace {

std::string record_name(const FileStamp& stamp) { return text(stamp.device, "-", stamp.inode); }

// One line: the digest, the stamp, and a checksum of both.
std::string record(const std::string& digest, const FileStamp& stamp) {
  const std::string line =
      text(digest, " ", record_name(stamp), " ", stamp.size, " ", stamp.modified, " ", stamp.changed);
  return text(line, " ", crc32c(line), "\n");
}

std::string recall(const FileStamp& stamp, const CacheLocation& cache) {
  for (const std::string& folder : cache.search_order()) {
    std::string line;
    guard(nullptr, [&] { line = File(folder + "/digests/" + record_name(stamp)).read_all(512); });
    if (std::string digest = line.substr(0, kKeyDigits); line == record(digest, stamp)) return digest;
  }
  return "";
}

void remember(const std::string& digest, const FileStamp& stamp, const CacheLocation& cache) {
  guard(nullptr, [&] {
    AtomicFile file(make_cache_folder(cache.folder, "digests") + "/" + record_name(stamp));
    file.write(record(digest, stamp));
    file.commit(AtomicFile::Durability::unsynced);
  });
}

}  // namespace

SourceDigest::SourceDigest(const File& file, const CacheLocation& cache) : path_(file.path()) {
  const int64_t now = wall_clock();
  stamp_ = file.stamp();
  // Only the kernel sets ctime, and every change moves it. A file system without it reports 0.
  settled_ = stamp_.changed > 0 && stamp_.changed < now - kSettlingNanoseconds;
  if (settled_) digest_ = recall(stamp_, cache);
  if (!digest_.empty()) return;
  digest_ = content_digest(file);
  if (file.stamp() != stamp_) fail_changed(path());
  if (settled_) remember(digest_, stamp_, cache);
}

void SourceDigest::check_unchanged(const CacheLocation& cache) const {
  if (path_status(path()).stamp != stamp_) fail_changed(path());
  if (!settled_ && SourceDigest(File(path_), cache).digest() != digest_) fail_changed(path());
}

}  // namespace tensoracle::core
