#include "tensoracle/c/digest.h"

#include <nanobind/stl/filesystem.h>

#include "binding.hpp"

namespace tensoracle::python {
namespace {

std::string digest_file(const std::filesystem::path& path, uint32_t threads) {
  char digest[TENSORACLE_DIGEST_SIZE];
  detail::call(tensoracle_digest_file, path.c_str(), threads, digest);
  return digest;
}

std::string digest_bytes(nb::handle data) {
  const byte_view bytes(data);
  const released_gil release;
  char digest[TENSORACLE_DIGEST_SIZE];
  detail::call(tensoracle_digest_bytes, bytes.data(), bytes.size(), digest);
  return digest;
}

uint32_t crc32c(nb::handle data, uint32_t crc) {
  const byte_view bytes(data);
  return tensoracle_crc32c(crc, bytes.data(), bytes.size());
}

const part digests([](nb::module_& m) {
  m.def("digest_file", &digest_file, "path"_a, "threads"_a = 0, without_gil(),
        "The content digest of a file, as an engine's identity holds it. `threads=0` uses all cores.");
  m.def("digest_bytes", &digest_bytes, "data"_a, "The content digest of a contiguous buffer.");
  m.def("crc32c", &crc32c, "data"_a, "crc"_a = 0);
});

}  // namespace
}  // namespace tensoracle::python
