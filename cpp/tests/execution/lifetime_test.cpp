// Failures, threads, closing at any moment, and saved kernels.
#include <cuda.h>
#include <sys/wait.h>
#include <unistd.h>

#include <deque>
#include <future>

#include "driver/test_driver.h"
#include "execution/test_backend.hpp"
#include "tensoracle/gpu.hpp"

using namespace tensoracle;
using namespace tensoracle::test;

namespace {

Traits like_rtx() {
  Traits traits;
  traits.compiles_kernels = true;
  return traits;
}

bool runs_right(const Execution& execution, int64_t rows, float first = 1) {
  return run(execution, rows_of(rows, first)) == answer_to(rows_of(rows, first));
}

// Takes an execution through staging, a captured graph and a moved one. A call that fails is made again: it
// must then be right. Returns the failures.
int exercise(TestEngine& engine, Execution& execution, const std::deque<OnGpu>& tensors, CUstream stream) {
  int failures = 0;
  const auto insist = [&](const std::function<void()>& step) {
    if (refusal_of(step).empty()) return;
    ++failures;
    step();
  };
  insist([&] { execution = engine.execute(); });
  for (int call = 0; call < 5; ++call) insist([&] { CHECK(runs_right(execution, 3, float(call))); });
  for (size_t call = 0; call + 1 < tensors.size(); ++call)
    insist([&] {
      launch(execution, {tensors[call].binding(), tensors[call + 1].binding()}, call % 2 ? stream : nullptr);
    });
  return failures;
}

// Calls `inject(engine, n)` for each n until `injected()` says that nothing failed.
template <class Inject, class Injected>
void sweep(Inject&& inject, Injected&& injected) {
  const TemporaryFolder cache;
  for (int position = 0;; ++position) {
    const int live = test_driver_live();
    bool failed = false;
    {
      TestEngine engine(like_rtx(), cache.path);
      std::deque<OnGpu> tensors;
      Floats expected = rows_of(2, 1);
      tensors.emplace_back(expected);
      for (int call = 0; call < 6; ++call) {
        tensors.emplace_back(rows_of(2, 0));
        expected = answer_to(expected);
      }
      CUstream stream = nullptr;
      {
        const device_scope scope(0);
        cuStreamCreate(&stream, 0);
      }
      Execution execution;
      inject(engine, position);
      CHECK(exercise(engine, execution, tensors, stream) <= 1);
      failed = injected();
      engine.hook = nullptr;
      test_driver_fail_after(-1, nullptr);
      CHECK(tensors.back().read(stream) == expected);
      // Whatever failed, it goes on to replay.
      const int64_t replays = statistic(execution, "replays");
      for (int call = 0; call < 4; ++call) CHECK(runs_right(execution, 3));
      CHECK(statistic(execution, "replays") > replays);
      execution.reset();
      engine.close();
      CHECK(engine.contexts == 0 && engine.releases > 0 && engine.releases <= 2);
      const device_scope scope(0);
      cuStreamDestroy(stream);
    }
    CHECK(test_driver_live() == live && test_driver_misuses() == 0);
    if (!failed) return;
  }
}

}  // namespace

TEST(any_driver_call_may_fail) {
  std::set<std::string> failed;
  sweep([](TestEngine&, int position) { test_driver_fail_after(position, nullptr); },
        [&] { return !failed.insert(test_driver_failed()).first->empty(); });
  for (const char* name :
       {"cuMemAlloc_v2", "cuMemHostAlloc", "cuMemcpyAsync", "cuEventRecord", "cuStreamEndCapture",
        "cuGraphLaunch", "cuGraphExecKernelNodeSetParams_v2", "cuCtxPushCurrent_v2"})
    CHECK(failed.count(name));
}

TEST(any_callback_may_fail_and_that_is_never_swallowed) {
  std::set<std::string> failed;
  std::string last;
  sweep(
      [&](TestEngine& engine, int position) {
        last.clear();
        engine.hook = [&, left = position](const std::string& name) mutable {
          if (name == "destroy" || left-- != 0) return false;
          failed.insert(last = name);
          return true;
        };
      },
      [&] { return !last.empty(); });
  CHECK(failed ==
        std::set<std::string>{"attach", "capture", "create", "enqueue", "import", "load", "set_shapes"});

  TestEngine engine;
  engine.hook = [](const std::string& name) { return name == "capture"; };
  const Execution execution = engine.execute();
  for (int call = 0; call < 3; ++call) CHECK(runs_right(execution, 1));
  for (int call = 0; call < 10; ++call) CHECK_REFUSED(runs_right(execution, 1), "callback");
  engine.hook = nullptr;
  CHECK(runs_right(execution, 1) && statistic(execution, "replays") == 1);
}

TEST(a_driver_call_that_fails_in_a_teardown_leaks_nothing) {
  TestEngine engine(like_rtx());
  const int live = test_driver_live();
  for (int position = 0; position == 0 || *test_driver_failed(); ++position) {
    test_driver_fail_after(-1, nullptr);
    Execution execution = engine.execute();
    for (int call = 0; call < 5; ++call) CHECK(runs_right(execution, 2));
    // Without its context nothing can be freed.
    test_driver_fail_after(position, "cuCtx");
    execution.reset();
    CHECK(engine.contexts == 0 && test_driver_live() == live);
  }
  test_driver_fail_after(-1, nullptr);
}

TEST(an_execution_may_be_closed_from_inside_any_of_its_callbacks) {
  for (const char* moment : {"create", "attach", "set_shapes", "enqueue", "capture"}) {
    TestEngine engine(like_rtx());
    const Execution execution = engine.execute();
    std::string nested;
    engine.hook = [&](const std::string& name) {
      if (name != moment || !nested.empty()) return false;
      nested = refusal_of([&] { runs_right(execution, 1); });
      tensoracle_execution_close(execution.get());
      return false;
    };
    while (nested.empty()) CHECK(runs_right(execution, 2));
    CHECK(nested.find("in the middle of a call") != nested.npos);
    CHECK(engine.contexts == 0 && engine.overlaps == 0);
    CHECK_REFUSED(runs_right(execution, 2), "closed");
  }
}

TEST(what_is_destroyed_during_a_capture_is_torn_down_after_the_call) {
  TestEngine engine(like_rtx()), other(like_rtx());
  Execution sibling = engine.execute(), stranger = other.execute();
  const Execution execution = engine.execute();
  bool intact = false;
  engine.hook = [&](const std::string& name) {
    if (name != "capture" || !sibling) return false;
    sibling.reset();
    stranger.reset();
    other.close();
    intact = other.contexts == 1 && other.releases == 0;
    return false;
  };
  for (int call = 0; call < 4; ++call) CHECK(runs_right(execution, 2));
  CHECK(intact && engine.overlaps == 0 && other.releases == 1 && statistic(execution, "replays") == 1);
}

TEST(an_execution_keeps_its_engine_loaded_until_it_is_closed) {
  TestEngine engine;
  const Execution execution = engine.execute();
  engine.close();
  CHECK(runs_right(execution, 2) && engine.releases == 0);
  tensoracle_execution_close(execution.get());
  CHECK(engine.releases == 1);
}

TEST(threads_run_share_close_and_save_at_once) {
  TestEngine engine(like_rtx());
  const Execution shared = engine.execute();
  const detail::owned<tensoracle_activations, tensoracle_activations_destroy> memory(
      detail::result_of<tensoracle_activations*>(tensoracle_activations_create, 0, 1024));
  std::vector<std::future<void>> threads;
  for (int number = 0; number < 4; ++number) {
    threads.push_back(std::async(std::launch::async, [&, number] {
      for (int round = 0; round < 12; ++round) {
        const Execution own =
            engine.execute([&](auto& options) { options.activations = round % 2 ? memory.get() : nullptr; });
        for (int call = 0; call < 6; ++call) {
          CHECK(runs_right(own, 1 + round, float(number)));
          const std::string refusal = refusal_of([&] { CHECK(runs_right(shared, 1 + number, float(call))); });
          CHECK(refusal.empty() || refusal == "this execution is closed");
          if (tensoracle_execution_save_delay(own.get()) > 0)
            detail::call(tensoracle_execution_save_kernels, shared.get());
        }
        CHECK(statistic(own, "replays") == 3);
        if (round == 8) tensoracle_execution_close(shared.get());
      }
    }));
  }
  for (std::future<void>& thread : threads) thread.get();
  CHECK(engine.overlaps == 0 && engine.contexts == 0 && test_driver_misuses() == 0);
}

TEST(threads_never_capture_at_once_even_for_different_engines) {
  std::vector<std::future<void>> threads;
  for (int number = 0; number < 3; ++number) {
    threads.push_back(std::async(std::launch::async, [] {
      TestEngine engine;
      engine.hook = [](const std::string& name) { return name == "capture" && usleep(1000) != 0; };
      for (int round = 0; round < 10; ++round) {
        const Execution execution = engine.execute();
        for (int call = 0; call < 4; ++call) CHECK(runs_right(execution, 1));
        CHECK(statistic(execution, "replays") == 1);
      }
    }));
  }
  for (std::future<void>& thread : threads) thread.get();
  CHECK(test_driver_misuses() == 0);
}

TEST(kernels_are_saved_at_once_then_when_due_and_merged_with_those_of_others) {
  const TemporaryFolder cache;
  const auto saved = [&] { return TestEngine(like_rtx(), cache.path).load().kernels; };
  TestEngine one(like_rtx(), cache.path), other(like_rtx(), cache.path);
  other.load();
  const Execution execution = one.execute();
  CHECK(saved() == std::set<std::string>{"generic"});
  CHECK(tensoracle_execution_save_delay(execution.get()) == 0);

  CHECK(runs_right(execution, 1) && tensoracle_execution_save_delay(execution.get()) == 2);
  CHECK(runs_right(execution, 5) && tensoracle_execution_save_delay(execution.get()) == 0);
  CHECK(runs_right(other.execute(), 7));
  detail::call(tensoracle_execution_save_kernels, execution.get());
  CHECK(saved() == std::set<std::string>{"generic", "2 1", "2 5", "2 7"});

  const int exports = one.exports;
  CHECK(runs_right(execution, 1) && tensoracle_execution_save_delay(execution.get()) == 0);
  tensoracle_execution_close(execution.get());
  CHECK(one.exports == exports);
}

TEST(saved_kernels_stop_growing) {
  const TemporaryFolder cache;
  TestEngine engine(like_rtx(), cache.path);
  CHECK(runs_right(engine.execute(), 1));
  engine.kernels.insert(std::string(8 << 20, 'k'));
  CHECK(runs_right(engine.execute(), 2));
  const int exports = engine.exports;
  CHECK(runs_right(engine.execute(), 3) && engine.exports == exports);
  CHECK(TestEngine(like_rtx(), cache.path).load().kernels == std::set<std::string>{"generic", "2 1"});
}

TEST(a_forked_child_is_refused_and_destroys_nothing) {
  TestEngine engine(like_rtx());
  Execution execution = engine.execute();
  const pid_t child = fork();
  if (child == 0) {
    const bool refused = refusal_of([&] { runs_right(execution, 1); }).find("forked") != std::string::npos;
    execution.reset();
    engine.close();
    _exit(refused && engine.contexts == 1 && engine.releases == 0 ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0 && runs_right(execution, 1));
}
