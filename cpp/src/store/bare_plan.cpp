#include "store/bare_plan.hpp"

#include <algorithm>
#include <cstring>

#include "identity/declaration.hpp"
#include "identity/identity.hpp"
#include "identity/source_digest.hpp"
#include "platform/folder.hpp"

namespace tensoracle::core {
namespace {

// TensorRT-RTX's plans start with "vtrt", and give their size at byte 16.
constexpr size_t kPlanSizeOffset = 16, kPlanStart = 32;

void check_bare_plan(const File& file, const Backend& backend) {
  const uint64_t size = file.stamp().size;
  std::string start(std::min<uint64_t>(size, kPlanStart), '\0');
  file.read(0, start.data(), start.size());
  const std::string name = quote(file.path());
  if (!is_bare_plan(start)) {
    try {
      read_engine_head(file);
    } catch (const Error& failure) {
      if (std::string_view(failure.kind) != "foreign") throw;
      throw Error(TENSORACLE_CORRUPT_ENGINE, name + " is not a TensorRT plan", "foreign");
    }
    throw Error(TENSORACLE_INVALID_ARGUMENT,
                name + " is a tensoracle engine file, not a bare plan; load it with load_engine",
                "engine_file");
  }
  uint64_t declared = kPlanStart;
  if (size >= kPlanStart && backend.family() == "tensorrt_rtx" && starts_with(start, "vtrt"))
    std::memcpy(&declared, start.data() + kPlanSizeOffset, sizeof declared);
  if (size < declared) {
    throw Error(TENSORACLE_CORRUPT_ENGINE,
                text(name, " is truncated: it has ", size, " bytes, and needs at least ", declared),
                "truncated");
  }
}

std::string name_of_plan(const std::string& path) {
  const std::string file(name_of(path));
  const size_t dot = file.rfind('.');
  return dot == 0 ? file : file.substr(0, dot);
}

}  // namespace

bool is_bare_plan(std::string_view start) {
  return starts_with(start, "ftrt") || starts_with(start, "ptrt") || starts_with(start, "vtrt");
}

EngineFile open_bare_plan(const File& file, const CacheLocation& cache, const Json& query) {
  const Backend backend = parse_backend(query.at("backend"));
  check_bare_plan(file, backend);
  const SourceDigest source(file, cache);
  Json ranges = query.value("value_ranges", Json::array());
  parse_profiles(ranges);
  Json identity = {{"name", name_of_plan(file.path())},
                   {"bare_plan", true},
                   {"backend", {{"name", backend.family()}, {"version", backend.version}}},
                   {"platform", platform_identity()},
                   {"target", Json::object()},
                   {"settings", {{"version_compatible", query.value("allow_host_code", false)}}},
                   {"plugins", Json::array()},
                   {"inputs", ranges.empty() ? Json::object() : ranges.at(0)}};
  if (ranges.size() > 1) identity["more_profiles"] = Json(ranges.begin() + 1, ranges.end());
  return EngineFile::around_plan(file, {{"kind", "engine"},
                                        {"key", source.digest()},
                                        {"identity", std::move(identity)},
                                        {"io", Json::array()},
                                        {"build", Json::object()}});
}

}  // namespace tensoracle::core
