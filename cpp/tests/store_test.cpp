// The store through its C ABI, with any bytes for a plan.
#include <atomic>
#include <thread>

#include "check.hpp"
#include "identity/identity.hpp"
#include "store/entry.hpp"
#include "store/request.hpp"
#include "store/side_file.hpp"
#include "tensoracle/base.hpp"

using namespace tensoracle::core;
using tensoracle::detail::owned;
using tensoracle::detail::result_of;

namespace {

using Entry = owned<tensoracle_entry, tensoracle_entry_destroy>;

constexpr char kNetwork[] =
    R"({"tensors": [{"name": "y", "input": false, "dtype": "float32", "shape": [1]}]})";

Entry resolve(const std::string& cache, std::atomic<int>& builds, const Json& changes = Json::object()) {
  Json declaration = {{"name", "test"},
                      {"graph_version", "1"},
                      {"cache_dir", cache},
                      {"backend", {{"name", "tensorrt_rtx"}, {"version", "1.6.1.120"}}}};
  declaration.update(changes);
  const owned<tensoracle_request, tensoracle_request_destroy> request(
      result_of<tensoracle_request*>(tensoracle_request_create, dump_json(declaration).c_str()));
  tensoracle_request_callbacks callbacks{sizeof callbacks, &builds, nullptr, nullptr, nullptr};
  callbacks.build = [](void* user, tensoracle_request* self, const tensoracle_weights*,
                       int32_t define_only) -> int {
    ++*static_cast<std::atomic<int>*>(user);
    return tensoracle_request_set_network(self, kNetwork, nullptr) ||
           (!define_only && tensoracle_request_set_plan(self, "plan", 4, nullptr));
  };
  return Entry(result_of<tensoracle_entry*>(tensoracle_request_resolve, request.get(), &callbacks));
}

Json description(const Json& tensor, const Json& profiles = Json::array()) {
  Json complete = {{"name", "t"}, {"input", true}, {"dtype", "float16"}, {"shape", {-1}}};
  complete.update(tensor);
  return {{"tensors", Json::array({complete})}, {"profiles", profiles}};
}

Json range(int min, int opt, int max) { return {{"t", {{"min", {min}}, {"opt", {opt}}, {"max", {max}}}}}; }

}  // namespace

TEST(of_many_threads_one_builds_and_all_get_the_plan) {
  const tensoracle::test::TemporaryFolder cache;
  std::atomic<int> builds{0}, served{0};
  std::vector<std::thread> threads;
  for (int index = 0; index < 16; ++index)
    threads.emplace_back([&] { served += resolve(cache.path, builds)->file.section("plan") == "plan"; });
  for (std::thread& thread : threads) thread.join();
  CHECK(builds == 1 && served == 16);
  CHECK(resolve(cache.path, builds, {{"tf32", true}})->reason == "settings.tf32: false -> true");
}

TEST(timings_are_merged_with_the_latest_and_refused_ones_are_replaced) {
  // A timing cache here is a string, to which a build adds a letter.
  struct Builder {
    std::string adds, meanwhile, refuses;
    std::string held = "", attached = "";
    tensoracle_request* request = nullptr;
  };
  const tensoracle::test::TemporaryFolder cache;
  const auto attached_by = [&](Builder builder) {
    const Json declaration = {{"name", "test"},
                              {"graph_version", builder.adds},
                              {"cache_dir", cache.path},
                              {"backend", {{"name", "tensorrt_rtx"}, {"version", "1"}}}};
    const owned<tensoracle_request, tensoracle_request_destroy> request(
        result_of<tensoracle_request*>(tensoracle_request_create, dump_json(declaration).c_str()));
    builder.request = request.get();
    tensoracle_request_callbacks callbacks{sizeof callbacks, &builder, nullptr, nullptr, nullptr};
    callbacks.build = [](void* state, tensoracle_request* wish, const tensoracle_weights*, int32_t) -> int {
      tensoracle_timing_callbacks timing{sizeof timing, state, nullptr, nullptr, nullptr};
      timing.attach = [](void* user, const void* data, size_t size, int32_t* accepted) {
        Builder& self = *static_cast<Builder*>(user);
        self.held = self.attached = std::string(static_cast<const char*>(data), size);
        *accepted = self.held.empty() || self.held != self.refuses;
        return 0;
      };
      timing.build = [](void* user, int32_t* built) -> int {
        Builder& self = *static_cast<Builder*>(user);
        self.held += self.adds;
        *built = 1;
        if (!self.meanwhile.empty())
          write_side_file(self.request->timings_path(true), "timings", Json::object(), self.meanwhile);
        return 0;
      };
      timing.merge = [](void* user, const void* data, size_t size, const void** merged, size_t* merged_size) {
        Builder& self = *static_cast<Builder*>(user);
        const std::string latest(static_cast<const char*>(data), size);
        if (latest != self.attached && latest != self.refuses) self.held += latest;
        *merged = self.held.data();
        *merged_size = self.held.size();
        return 0;
      };
      return tensoracle_request_set_network(wish, kNetwork, nullptr) ||
             tensoracle_request_build_with_timings(wish, &timing, nullptr) ||
             tensoracle_request_set_plan(wish, "plan", 4, nullptr);
    };
    Entry(result_of<tensoracle_entry*>(tensoracle_request_resolve, request.get(), &callbacks));
    return builder.attached;
  };
  CHECK(attached_by({"a", "", ""}) == "");
  CHECK(attached_by({"b", "X", ""}) == "a");
  CHECK(attached_by({"c", "", ""}) == "abX");
  CHECK(attached_by({"d", "", "abXc"}) == "");
  CHECK(attached_by({"e", "", ""}) == "d");
}

TEST(with_no_version_an_incomplete_description_of_the_network_is_refused) {
  const tensoracle::test::TemporaryFolder cache;
  std::atomic<int> builds{0};
  std::string kind;
  try {
    resolve(cache.path, builds, {{"graph_version", nullptr}});
  } catch (const tensoracle::error& failure) {
    kind = failure.kind();
  }
  CHECK(kind == "uncovered");
}

TEST(an_entry_stays_readable_while_it_is_replaced) {
  const tensoracle::test::TemporaryFolder cache;
  std::atomic<int> builds{0};
  const Entry old = resolve(cache.path, builds);
  CHECK(resolve(cache.path, builds, {{"force_rebuild", true}})->built);
  old->file.release_pages();
  CHECK(old->file.section("plan") == "plan");
}

TEST(the_wrong_backend_version_or_platform_is_named_without_a_gpu) {
  Json identity = {{"backend", {{"name", "tensorrt"}, {"version", "11.1.0.106"}}},
                   {"settings", Json::object()},
                   {"platform", {{"os", "linux"}, {"cpu", "other"}}}};
  const auto says = [&](const char* name, const char* version, const char* fragment) {
    return incompatibility(identity, {name, version}, 0).find(fragment) != std::string::npos;
  };
  CHECK(says("tensorrt_rtx", "1.6.1.120",
             "built with tensorrt 11.1.0.106, and this process uses tensorrt_rtx"));
  CHECK(says("tensorrt", "11.4.0.1", "Install that version"));
  CHECK(says("tensorrt_lean", "11.1.0.106", "only engines built with version_compatible"));
  CHECK(says("tensorrt", "11.1.0.106", "another platform (cpu: 'other' -> "));
  identity["settings"]["version_compatible"] = true;
  CHECK(says("tensorrt_lean", "11.10.0.1", "another platform"));
  CHECK(says("tensorrt_lean", "11.0.9.999", "the same or a later version"));
  CHECK(says("tensorrt", "12.1.0.106", "the same or a later version"));
  CHECK(says("tensorrt", "10.16.1.11", "the same or a later version"));
  identity["backend"]["version"] = "10.16.1.11";
  CHECK(says("tensorrt_lean", "11.0.0.1", "another platform"));
  CHECK(says("tensorrt", "12.0.0.1", "the same or a later version"));
  identity["settings"]["exclude_lean_runtime"] = true;
  CHECK(says("tensorrt_lean", "10.16.1.11", "another platform"));
  CHECK(says("tensorrt_lean", "11.0.0.1", "With exclude_lean_runtime it needs that version"));
}

TEST(every_field_of_a_gpus_kind_is_in_the_key) {
  const Json kind = {{"name", "NVIDIA H200"}, {"multiprocessors", 132}, {"ecc", 1}};
  const EngineDeclaration declaration = parse_declaration(
      R"({"name": "a", "graph_version": "1", "backend": {"name": "tensorrt", "version": "11.1.0.106"}})");
  for (const auto& field : kind.items()) {
    Json other = kind;
    other[field.key()] = 0;
    const Json before = make_identity(declaration, {}, kind), after = make_identity(declaration, {}, other);
    CHECK(key_of(before) != key_of(after));
    CHECK(differences(before, after).at(0).field == "target." + field.key());
  }
}

TEST(tensors_that_cannot_be_run_are_refused_by_name) {
  CHECK_FAILS(tensoracle_signature(description({{"host", true}})), "input 't' is located on the host");
  CHECK_FAILS(tensoracle_signature(description({{"shape_tensor", true}})), "input 't' is a shape tensor");
  CHECK_FAILS(tensoracle_signature(description({{"input", false}, {"data_dependent", true}})),
              "output 't' has a shape that depends on the data");
  CHECK_FAILS(tensoracle_signature(description({{"linear", false}})), "vectorised");
}

TEST(a_shape_takes_the_profile_with_the_nearest_optimum) {
  const tensoracle_signature signature(
      description(Json::object(), {range(1, 1, 64), range(1, 32, 64), range(100, 100, 200)}));
  CHECK(signature.select_profile({{2}}) == 0);
  CHECK(signature.select_profile({{16}}) == 1);
  CHECK(signature.select_profile({{200}}) == 2);
  CHECK_FAILS(signature.select_profile({{65}}),
              "input 't' has shape (65,); this engine accepts (1,) to (64,), or");
}
