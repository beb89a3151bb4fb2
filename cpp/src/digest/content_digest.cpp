#include "digest/content_digest.hpp"

#include <algorithm>
#include <memory>
#include <vector>

#include "digest/sha256.hpp"
#include "platform/threads.hpp"

namespace tensoracle::core {
namespace {

constexpr uint64_t kDigestChunk = 1 << 20;
// Small enough for the hash to find what was read still in the CPU's cache.
constexpr uint64_t kSlice = 1 << 16;

// `read(offset, size, buffer)` returns those bytes, and may use the buffer for them.
template <class Read>
std::string digest_tree(uint64_t size, unsigned threads, const Read& read) {
  const size_t chunks = (size + kDigestChunk - 1) / kDigestChunk;
  std::vector<Digest> leaves(chunks + 1);
  parallel_for((chunks + 1) / 2, threads, [&](size_t pair) {
    const std::unique_ptr<char[]> buffers(new char[2 * kSlice]);
    const auto slice = [&](size_t side, uint64_t within) {
      const uint64_t offset = std::min(size, (2 * pair + side) * kDigestChunk + within);
      return read(offset, std::min(kSlice, size - offset), buffers.get() + side * kSlice);
    };
    Sha256 first, second;
    for (uint64_t within = 0; within < kDigestChunk; within += kSlice) {
      Sha256::update_both(first, slice(0, within), second, slice(1, within));
    }
    leaves[2 * pair] = first.finish();
    leaves[2 * pair + 1] = second.finish();
  });
  Sha256 root;
  root.update("tensoracle-tree-1").update({reinterpret_cast<const char*>(&size), sizeof size});
  return to_hex(
      root.update({reinterpret_cast<const char*>(leaves.data()), chunks * sizeof(Digest)}).finish());
}

}  // namespace

// Read, not mapped: a file that shrinks meanwhile is then an error instead of a SIGBUS.
std::string content_digest(const File& file, unsigned threads) {
  return digest_tree(file.stamp().size, threads, [&](uint64_t offset, size_t size, char* buffer) {
    file.read(offset, buffer, size);
    return std::string_view(buffer, size);
  });
}

std::string content_digest(std::string_view bytes, unsigned threads) {
  return digest_tree(bytes.size(), threads,
                     [&](uint64_t offset, size_t size, char*) { return bytes.substr(offset, size); });
}

}  // namespace tensoracle::core
