#include "tensoracle/cache.hpp"

#include <fstream>

#include "check.hpp"
#include "identity/identity.hpp"
#include "platform/folder.hpp"
#include "store/engine_file.hpp"

using namespace tensoracle::core;

namespace {

struct MadeEngine {
  explicit MadeEngine(const std::string& name) {
    const Json identity = {{"name", name},
                           {"backend", {{"name", "tensorrt"}, {"version", "11.0"}}},
                           {"target", Json::object()},
                           {"settings", Json::object()}};
    key = key_of(identity);
    file = entry_path("", name, key).substr(1);
    encode_engine_file({{"kind", "engine"},
                        {"key", key},
                        {"identity", identity},
                        {"build", Json::object()},
                        {"io", Json::array()}},
                       {{"plan", "a plan"}}, [&](std::string_view bytes) { content += bytes; });
  }
  std::string key, file, content;
};

tensoracle_status add(const std::string& folder, const std::string& file, const std::string& content) {
  tensoracle_staged_file* staged = nullptr;
  tensoracle_status status = tensoracle_staged_file_create(folder.c_str(), file.c_str(), &staged, nullptr);
  if (!status) status = tensoracle_staged_file_write(staged, content.data(), content.size(), nullptr);
  if (!status) status = tensoracle_staged_file_commit(staged, nullptr);
  tensoracle_staged_file_destroy(staged);
  return status;
}

}  // namespace

TEST(a_cache_is_listed_and_pruned_from_cpp) {
  const tensoracle::test::TemporaryFolder root;
  const std::string folder = root.path + "/a \"quoted\\\" cach\xc3\xa9";
  const MadeEngine first("first"), second("second");
  CHECK(add(folder, first.file, first.content) == TENSORACLE_OK);
  CHECK(add(folder, second.file, second.content) == TENSORACLE_OK);
  const tensoracle::cache cache(folder);
  CHECK(cache.list().string("/entries/1/name") == "second");
  CHECK(cache.verify(cache.list().string("/entries/0/path")).string("/header/key") == first.key);
  CHECK(cache.plan_unused_for(std::chrono::hours(1)).size("/remove") == 0);
  CHECK(cache.plan_removal(second.key).string("/remove/0/name") == "second");

  const tensoracle::document plan = cache.plan_max_size(second.content.size());
  CHECK(cache.prune(plan).string("/removed/0/key") == first.key);
  CHECK(cache.prune(plan).size("/missing") == 1);
  CHECK(cache.list().size("/entries") == 1);
}

TEST(a_staged_file_must_be_what_its_name_says) {
  const tensoracle::test::TemporaryFolder root;
  const MadeEngine first("first"), second("second");
  CHECK(add(root.path, first.file, second.content) == TENSORACLE_CORRUPT_ENGINE);
  CHECK(add(root.path, first.file, first.content + "x") == TENSORACLE_CORRUPT_ENGINE);
  CHECK(add(root.path, text("engines/other.", first.key, ".engine"), first.content) ==
        TENSORACLE_CORRUPT_ENGINE);
  CHECK(add(root.path, text("plugins/", first.key, ".so"), "a library") == TENSORACLE_CORRUPT_ENGINE);
  for (const std::string& file : {"../" + first.file, "/" + first.file, text("locks/", first.key, ".lock")})
    CHECK(add(root.path, file, first.content) == TENSORACLE_INVALID_ARGUMENT);
  CHECK(list_folder(root.path + "/engines").empty() && list_folder(root.path + "/plugins").empty());
}

TEST(an_edited_plan_reaches_nothing_outside_the_cache) {
  const tensoracle::test::TemporaryFolder root;
  const MadeEngine engine("first");
  const std::string outside = root.path + "/mine";
  std::ofstream(outside) << "precious";
  CHECK(add(root.path + "/cache", engine.file, engine.content) == TENSORACLE_OK);
  const Json plan = {
      {"path", root.path + "/cache"},
      {"layers", Json::array()},
      {"excluded", Json::array()},
      {"remove", {{{"file", "../mine"}}, {{"file", engine.file}, {"side_files", {"../mine"}}}}}};
  const auto report = tensoracle::document::from(tensoracle_cache_prune, dump_json(plan).c_str());
  CHECK(report.size("/excluded") == 1 && report.size("/removed") == 1);
  CHECK(path_status(outside).kind == PathKind::file);
}
