// The stored program on the test driver: y = (2x + 1) * 3 - 5, by a plan, a kernel and another plan.
#include <cuda.h>

#include <filesystem>
#include <list>
#include <sstream>
#include <thread>

#include "driver/test_driver.h"
#include "execution/test_backend.hpp"

namespace tensoracle::test::programs {
namespace {

using core::Json;

// Its plans are the two numbers of out = in * scale + shift, which they compute by way of activation memory.
class ProgramEngine {
 public:
  explicit ProgramEngine(const std::function<void(tensoracle_backend&)>& change = {},
                         Json changed_tensors = {})
      : changed_tensors_(std::move(changed_tensors)) {
    const std::string path = folder_.path + "/stored.engine";
    std::filesystem::copy_file(TENSORACLE_REPOSITORY "/packages/core/tests/data/version2.engine", path);
    const std::string query = core::dump_json({{"path", path}, {"cache_dir", folder_.path}});
    entry_.reset(detail::result_of<tensoracle_entry*>(tensoracle_entry_open, query.c_str()));
    tensoracle_backend backend = table();
    if (change) change(backend);
    engine_.reset(
        detail::result_of<tensoracle_engine*>(tensoracle_engine_create, entry_.get(), 0, nullptr, &backend));
  }

  Execution execute() {
    return Execution(
        detail::result_of<tensoracle_execution*>(tensoracle_execution_create, engine_.get(), nullptr));
  }

  std::atomic<int> contexts{0}, exports{0};
  std::atomic<bool> refuses_enqueue{false};

 private:
  struct Plan {
    ProgramEngine& engine;
    float scale = 0, shift = 0;
  };
  struct Context {
    float* activations = nullptr;
    uint64_t count = 0;
  };

  static int load_plan(void* user, const void* data, size_t size, void** plan_user,
                       tensoracle_deliver deliver, void* sink) {
    auto& self = *static_cast<ProgramEngine*>(user);
    Plan& plan = self.plans_.emplace_back(Plan{self});
    std::istringstream(std::string(static_cast<const char*>(data), size)) >> plan.scale >> plan.shift;
    *plan_user = &plan;
    const auto tensor = [](const char* name, bool input, int64_t rows) {
      return Json{{"name", name}, {"input", input}, {"dtype", "float32"}, {"shape", {rows, kWidth}}};
    };
    Json tensors = {tensor("in", true, -1), tensor("unused", true, 1), tensor("out", false, -1)};
    if (!self.changed_tensors_.is_null())
      tensors[self.changed_tensors_[0].get<size_t>()].update(self.changed_tensors_[1]);
    const std::string text =
        core::dump_json({{"tensors", tensors}, {"activation_bytes", kMaxRows * kWidth * 4}});
    deliver(sink, text.data(), text.size());
    return 0;
  }

  static int enqueue(void* user, void* lent, void* const* addresses, void* stream, int32_t) {
    const Plan& plan = *static_cast<Plan*>(user);
    const Context& context = *static_cast<Context*>(lent);
    if (!addresses[1] || plan.engine.refuses_enqueue) return 1;
    return test_driver_affine(stream, static_cast<float*>(addresses[0]), context.activations, context.count,
                              plan.scale, 0) ||
           test_driver_affine(stream, context.activations, static_cast<float*>(addresses[2]), context.count,
                              1, plan.shift);
  }

  tensoracle_backend table() {
    tensoracle_backend made{};
    made.struct_size = sizeof made;
    made.user = this;
    made.load = [](void*, tensoracle_deliver, void*) { return 1; };
    made.load_plan = load_plan;
    made.create_context = [](void* user, tensoracle_strategy, void** context) {
      ++static_cast<Plan*>(user)->engine.contexts;
      *context = new Context;
      return 0;
    };
    made.attach = [](void*, void* context, int32_t, void* activations, void*) {
      static_cast<Context*>(context)->activations = static_cast<float*>(activations);
      return reinterpret_cast<uintptr_t>(activations) % 512 ? 1 : 0;
    };
    made.destroy_context = [](void* user, void* context) {
      --static_cast<Plan*>(user)->engine.contexts;
      delete static_cast<Context*>(context);
    };
    made.set_shapes = [](void*, void* context, tensoracle_binding* const* tensors) {
      tensors[2]->shape[0] = tensors[0]->shape[0];
      static_cast<Context*>(context)->count = static_cast<uint64_t>(tensors[0]->shape[0] * kWidth);
      return 0;
    };
    made.enqueue = enqueue;
    made.import_kernels = [](void*, const void*, size_t, int32_t*) { return 0; };
    made.merge_kernels = [](void*, const void*, size_t, const void*, size_t, tensoracle_deliver, void*) {
      return 0;
    };
    made.export_kernels = [](void* user, tensoracle_deliver deliver, void* sink) {
      ++static_cast<ProgramEngine*>(user)->exports;
      deliver(sink, "kernels", 7);
      return 0;
    };
    return made;
  }

  const Json changed_tensors_;
  TemporaryFolder folder_;
  std::list<Plan> plans_;
  detail::owned<tensoracle_entry, tensoracle_entry_destroy> entry_;
  detail::owned<tensoracle_engine, tensoracle_engine_destroy> engine_;
};

Floats program_answer(Floats x) {
  for (float& value : x) value = (2 * value + 1) * 3 - 5;
  return x;
}

TEST(a_program_answers_at_every_size_and_is_replayed_as_one_graph) {
  const int live = test_driver_live();
  {
    ProgramEngine engine;
    {
      const Execution execution = engine.execute();
      for (const int64_t rows : {1, 64, 0, 33, 5, 5, 5, 5, 5, 5, 5, 5})
        CHECK(run(execution, rows_of(rows, 2)) == program_answer(rows_of(rows, 2)));
      CHECK(statistic(execution, "replays") >= 4 && statistic(execution, "graphs") == 1);
      CHECK_REFUSED(run(execution, rows_of(65, 0)), "this engine accepts");
    }
    CHECK(engine.contexts == 0 && engine.exports > 0);
  }
  CHECK(test_driver_live() == live && test_driver_misuses() == 0);
}

TEST(a_programs_graph_serves_tensors_at_new_addresses) {
  ProgramEngine engine;
  const Execution execution = engine.execute();
  std::list<OnGpu> memory;
  for (int call = 0; call < 30; ++call) {
    const Floats x = rows_of(3, static_cast<float>(call));
    const OnGpu &input = memory.emplace_back(x), &output = memory.emplace_back(rows_of(3, 0));
    launch(execution, {input.binding(), output.binding()}, nullptr);
    CHECK(output.read(nullptr) == program_answer(x));
  }
  CHECK(statistic(execution, "replays") >= 20);
}

TEST(threads_share_a_program_and_its_executions) {
  ProgramEngine engine;
  const Execution shared = engine.execute();
  std::atomic<int> wrong{0};
  std::vector<std::thread> threads;
  for (int number = 0; number < 4; ++number) {
    threads.emplace_back([&, number] {
      const Execution own = engine.execute();
      for (int call = 0; call < 30; ++call) {
        const Floats x = rows_of(1 + number, static_cast<float>(call));
        wrong += run(call % 2 ? own : shared, x) != program_answer(x);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(wrong == 0);
}

TEST(a_program_survives_a_failure_of_its_backend_or_of_any_driver_call) {
  const int live = test_driver_live();
  {
    ProgramEngine engine;
    const Execution execution = engine.execute();
    engine.refuses_enqueue = true;
    CHECK_REFUSED(run(execution, rows_of(2, 0)), "callback");
    engine.refuses_enqueue = false;
    CHECK(run(execution, rows_of(2, 0)) == program_answer(rows_of(2, 0)));
  }
  for (int calls = 0;; ++calls) {
    test_driver_fail_after(calls, "cuCtx");
    refusal_of([] {
      ProgramEngine engine;
      CHECK(run(engine.execute(), rows_of(2, 0)) == program_answer(rows_of(2, 0)));
    });
    const bool has_failed = *test_driver_failed();
    test_driver_fail_after(-1, nullptr);
    CHECK(test_driver_live() == live);
    if (!has_failed) break;
  }
}

TEST(a_plan_that_is_not_as_its_step_says_is_refused_at_the_load) {
  const auto load = [](size_t tensor, const Json& change) {
    ProgramEngine({}, Json::array({tensor, change}));
  };
  CHECK_REFUSED(load(0, {{"dtype", "float16"}}), "is not of the kind of value 0");
  CHECK_REFUSED(load(2, {{"shape", {-1}}}), "is not of the kind of value 2");
  CHECK_REFUSED(load(1, {{"shape", {-1, 4}}}), "no value is given for the tensor 'unused'");
  CHECK_REFUSED(load(2, {{"name", "other"}, {"shape", {1, 4}}}), "lacks an output");
  CHECK_REFUSED(load(2, {{"aliases", "in"}}), "updates an input in place");
}

TEST(a_program_is_incompatible_with_an_older_backend_and_with_a_gpu_that_no_cubin_fits) {
  CHECK_REFUSED(ProgramEngine([](tensoracle_backend& table) { table.struct_size = 96; }), "has no load_plan");
  test_driver_set_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 7);
  const std::string refusal = refusal_of([] { ProgramEngine(); });
  test_driver_set_attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 8);
  CHECK(refusal.find("its kernel 'scale' has code for") != refusal.npos);
}

TEST(an_output_is_trimmed_to_its_length_and_never_past_its_bound) {
  const char* const description = R"({"tensors": [
      {"name": "y", "input": false, "dtype": "float32", "shape": [2, -1], "lengths": [[1, "n"]]},
      {"name": "n", "input": false, "dtype": "int64", "shape": [1]}]})";
  const detail::owned<tensoracle_signature, tensoracle_signature_destroy> signature(
      detail::result_of<tensoracle_signature*>(tensoracle_signature_create, description));
  CHECK(!tensoracle_signature_is_length(signature.get(), 0) &&
        tensoracle_signature_is_length(signature.get(), 1));
  const auto trimmed = [&](int64_t length, int32_t on_host) {
    tensoracle_binding bindings[] = {
        {sizeof(tensoracle_binding), "y", nullptr, {2, 8}, 2, TENSORACLE_FLOAT32, 0},
        {sizeof(tensoracle_binding), "n", &length, {1}, 1, TENSORACLE_INT64, on_host}};
    detail::call(tensoracle_signature_trim, signature.get(), bindings, size_t{2});
    return bindings[0].shape[1];
  };
  CHECK(trimmed(0, 1) == 0 && trimmed(8, 1) == 8);
  CHECK_REFUSED(trimmed(9, 1), "its upper bound is 8");
  CHECK_REFUSED(trimmed(-1, 1), "its upper bound is 8");
  CHECK_REFUSED(trimmed(3, 0), "must be in host memory");
}

}  // namespace
}  // namespace tensoracle::test::programs
