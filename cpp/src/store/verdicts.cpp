#include "store/verdicts.hpp"

#include <mutex>

#include "cuda/device.hpp"
#include "digest/sha256.hpp"

namespace tensoracle::core {
namespace {

// The file is written again for each new shape, so it stays small. Shapes beyond these are checked in each
// process.
constexpr size_t kMostShapeVerdicts = 16384;
constexpr size_t kShapeTagDigits = 20;

}  // namespace

Verdicts Verdicts::read(const tensoracle_entry& entry, int device) {
  const std::optional<EngineFile> file = entry.read_side("check", device);
  if (!file || file->header().value("engine_checksum", Json()) != entry.file.head().checksum) return {};
  Verdicts stored;
  const tensoracle_status status = guard(nullptr, [&] {
    const Json& header = file->header();
    stored.samples_passed = header.value("samples_passed", header.at("passed").get<bool>());
    stored.example_failure = header.value("example_failure", "");
    if (!stored.samples_passed) stored.sample_failure = file->section("data");
    header.value("shapes", Json::object()).get_to(stored.shapes);
    header.value("proofs", Json::object()).get_to(stored.proofs);
  });
  return status == TENSORACLE_OK ? stored : Verdicts();
}

void Verdicts::update(const tensoracle_entry& entry, int device,
                      const std::function<void(Verdicts&)>& change) {
  static std::mutex writing;
  const std::lock_guard lock(writing);
  Verdicts verdicts = read(entry, device);
  change(verdicts);
  // The file is first of all the samples' verdict.
  if (!entry.file.header().contains("samples")) verdicts.samples_passed = true;
  if (!verdicts.samples_passed && verdicts.sample_failure.empty()) return;
  if (verdicts.shapes.size() > kMostShapeVerdicts) verdicts.shapes.erase(verdicts.shapes.begin());
  const std::string& failure = verdicts.samples_passed ? verdicts.example_failure : verdicts.sample_failure;
  entry.write_side("check", device,
                   {{"passed", failure.empty()},
                    {"engine_checksum", entry.file.head().checksum},
                    {"gpu", cuda::gpu_kind(device).at("name")},
                    {"samples_passed", verdicts.samples_passed},
                    {"example_failure", verdicts.example_failure},
                    {"shapes", verdicts.shapes},
                    {"proofs", verdicts.proofs}},
                   failure);
}

std::string claim_of(const char* kind, const Json& question) {
  return text(kind, " ", sha256_hex(dump_json(question)).substr(0, kShapeTagDigits));
}

std::string shape_tag(const std::vector<Shape>& extents, bool specialized) {
  return sha256_hex(dump_json(Json::array({extents, specialized}))).substr(0, kShapeTagDigits);
}

}  // namespace tensoracle::core
