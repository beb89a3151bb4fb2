// A call in two halves: start, wait and collect.
#include <future>

#include "driver/test_driver.h"
#include "execution/test_backend.hpp"

using namespace tensoracle;
using namespace tensoracle::test;

namespace {

struct Halves {
  Halves(const Execution& given, Floats input)
      : execution(given.get()),
        x(std::move(input)),
        y(x.size()),
        bindings{host_binding(x), detail::make_binding({})} {}

  bool start() {
    return detail::result_of<int32_t>(tensoracle_execution_start, execution, bindings, size_t{2}) != 0;
  }
  bool wait(double seconds) {
    return detail::result_of<int32_t>(tensoracle_execution_wait, execution, seconds) != 0;
  }
  const Floats& collect() {
    bindings[1].data = y.data();
    bindings[1].on_host = 1;
    detail::call(tensoracle_execution_collect, execution, bindings, size_t{2});
    return y;
  }

  tensoracle_execution* execution;
  Floats x, y;
  tensoracle_binding bindings[2];
};

void settle(const Execution& execution, int64_t rows) {
  for (int call = 0; call < 8; ++call) run(execution, rows_of(rows, 0));
}

}  // namespace

TEST(a_call_starts_only_once_it_has_a_graph_and_calls_no_backend) {
  TestEngine engine;
  const Execution execution = engine.execute();
  Halves call(execution, rows_of(3, 5));
  CHECK(!call.start());
  CHECK_REFUSED(call.collect(), "no started call");
  settle(execution, 3);
  engine.hook = [](const std::string&) { return true; };
  CHECK(call.start() && call.bindings[1].shape[0] == 3);
  call.x = rows_of(3, 0);
  call.bindings[0] = host_binding(call.x);
  CHECK(!call.wait(0) && call.wait(60));
  CHECK(call.collect() == answer_to(rows_of(3, 5)));
  CHECK_REFUSED(call.collect(), "no started call");
  engine.hook = nullptr;
}

TEST(a_started_call_is_padded_and_collect_waits_for_it) {
  for (const bool in_place : {false, true}) {
    Traits traits;
    traits.buckets = {2, 8};
    traits.in_place = in_place;
    TestEngine engine(traits);
    const Execution execution = engine.execute([](auto& options) { options.pad = R"({"*": 0})"; });
    while (detail::result_of<size_t>(tensoracle_execution_warm_up, execution.get())) {
    }
    for (int64_t rows = 1; rows <= 8; ++rows) {
      Halves call(execution, rows_of(rows, 7));
      CHECK(call.start() && call.collect() == answer_to(call.x));
    }
  }
}

TEST(another_call_drops_a_started_one_and_gets_its_own_answer) {
  TestEngine engine;
  const Execution execution = engine.execute();
  settle(execution, 64);
  settle(execution, 1);
  Halves dropped(execution, rows_of(1, 5)), second(execution, rows_of(1, 6));
  CHECK(dropped.start() && !second.start());
  CHECK(run(execution, rows_of(64, 9)) == answer_to(rows_of(64, 9)));
  CHECK_REFUSED(dropped.collect(), "another call");
  CHECK(second.start());
  second.bindings[1].shape[0] = 2;
  CHECK_REFUSED(second.collect(), "these inputs give");
  second.bindings[1].shape[0] = 1;
  CHECK(second.collect() == answer_to(second.x));
  // The execution is closed with this one running.
  CHECK(second.start());
}

TEST(start_declines_state_gpu_memory_and_an_engine_with_no_graphs) {
  TestEngine engine;
  const Execution plain = engine.execute(),
                  enqueued = engine.execute([](auto& options) { options.no_cuda_graphs = 1; });
  const Execution keeping = engine.execute([](auto& options) { options.state = R"({"x": "y"})"; });
  for (const Execution* execution : {&plain, &enqueued, &keeping}) settle(*execution, 2);
  CHECK(!Halves(enqueued, rows_of(2, 0)).start() && !Halves(keeping, rows_of(2, 0)).start());
  const OnGpu x(rows_of(2, 0));
  Halves call(plain, rows_of(2, 0));
  call.bindings[0] = x.binding();
  CHECK(!call.start());
}

TEST(start_does_not_wait_for_another_threads_call) {
  TestEngine engine;
  const Execution execution = engine.execute();
  settle(execution, 2);
  Halves call(execution, rows_of(2, 1));
  int declined = 0;
  engine.hook = [&](const std::string& name) {
    if (name == "enqueue") declined += !std::async(std::launch::async, [&] { return call.start(); }).get();
    return false;
  };
  run(execution, rows_of(1, 0));
  engine.hook = nullptr;
  CHECK(declined == 1 && call.start());
}

TEST(a_started_call_survives_the_failure_of_each_driver_call) {
  TestEngine engine;
  const Execution execution = engine.execute();
  settle(execution, 2);
  for (int calls = 0;; ++calls) {
    Halves call(execution, rows_of(2, static_cast<float>(calls)));
    test_driver_fail_after(calls, "cuCtx");
    const std::string refusal =
        refusal_of([&] { CHECK(call.start() && call.wait(60) && call.collect() == answer_to(call.x)); });
    const std::string failed = test_driver_failed();
    test_driver_fail_after(-1, nullptr);
    CHECK(refusal.find(failed) != std::string::npos);
    CHECK(run(execution, rows_of(2, 3)) == answer_to(rows_of(2, 3)));
    if (failed.empty()) break;
  }
}
