// How calls are launched: contexts, staging and graphs.
#include <cuda.h>

#include <deque>

#include "execution/launch_plan.hpp"
#include "execution/test_backend.hpp"
#include "tensoracle/gpu.hpp"

using namespace tensoracle;
using namespace tensoracle::test;

namespace {

template <class Change>
Traits traits_with(Change&& change) {
  Traits traits;
  change(traits);
  return traits;
}
#define WITH(...) traits_with([](Traits& is) { __VA_ARGS__; })

struct TestStream {
  TestStream() { cuStreamCreate(&handle, 0); }
  ~TestStream() { cuStreamDestroy(handle); }
  const device_scope scope{0};
  CUstream handle = nullptr;
};

// Twenty calls at addresses that never repeat, all issued before any is waited for.
void run_at_new_addresses(const TestEngine& engine, const Execution& execution) {
  std::deque<OnGpu> inputs, outputs;
  const OnGpu unused(rows_of(1, 0));
  for (int call = 0; call < 20; ++call) {
    std::vector bindings{inputs.emplace_back(rows_of(2, float(call))).binding(),
                         outputs.emplace_back(rows_of(2, 0)).binding()};
    if (engine.traits.unused_input) bindings.insert(bindings.begin() + 1, unused.binding());
    launch(execution, bindings, nullptr);
  }
  for (size_t call = 0; call < 20; ++call)
    CHECK(outputs[call].read(nullptr) == answer_to(rows_of(2, float(call))));
}

tensoracle_binding count_of(const int32_t& rows) {
  static const std::string name = "extra";
  return detail::bind(name, on_host(&rows, {1}));
}

}  // namespace

TEST(the_plan_prefers_the_cheapest_launch_that_is_right) {
  using core::Launch;
  core::LaunchFacts facts;
  facts.has_graph = facts.movable = facts.recurs = facts.has_room = facts.may_try_moving = true;
  CHECK(plan_launch(facts) == Launch::enqueue);
  const auto after = [&](bool& fact, bool value) {
    fact = value;
    return plan_launch(facts);
  };
  CHECK(after(facts.replayable, true) == Launch::replay);
  CHECK(after(facts.has_graph, false) == Launch::move);
  CHECK(after(facts.movable, false) == Launch::enqueue);
  CHECK(after(facts.warm, true) == Launch::capture);
  CHECK(after(facts.has_room, false) == Launch::try_moving);
  CHECK(after(facts.may_try_moving, false) == Launch::examine);
  const auto with = [&](size_t nodes, size_t bytes) {
    facts.nodes = nodes;
    facts.bytes = bytes;
    return plan_launch(facts);
  };
  CHECK(with(8, 2 << 20) == Launch::stage);
  CHECK(with(8, (2 << 20) + 1) == Launch::enqueue);
  CHECK(with(7, 0) == Launch::enqueue);
  CHECK(with(1000, (32 << 20) + 1) == Launch::enqueue);
}

TEST(a_recurring_call_is_replayed_and_every_call_runs_once) {
  TestEngine engine;
  const Execution execution = engine.execute();
  for (int call = 0; call < 10; ++call)
    CHECK(run(execution, rows_of(3, float(call))) == answer_to(rows_of(3, float(call))));
  CHECK(engine.runs == 3 && statistic(execution, "enqueues") == 3 && statistic(execution, "replays") == 7);
  CHECK(statistic(execution, "graphs") == 1 && statistic(execution, "contexts") == 1);
}

TEST(without_graphs_nothing_is_captured) {
  TestEngine engine;
  const Execution execution = engine.execute([](auto& options) { options.no_cuda_graphs = 1; });
  run_at_new_addresses(engine, execution);
  CHECK(engine.runs == 20 && statistic(execution, "captures") == 0);
}

TEST(one_graph_is_moved_to_new_addresses_while_earlier_launches_wait) {
  TestEngine engine;
  const Execution execution = engine.execute();
  run_at_new_addresses(engine, execution);
  CHECK(statistic(execution, "moved_replays") == 17 && statistic(execution, "graphs") == 1);
}

TEST(a_graph_that_cannot_be_moved_is_staged_if_it_has_enough_kernels) {
  for (const int idle : {0, 6}) {
    Traits traits = WITH(is.unused_input = true);
    traits.idle_kernels = idle;
    TestEngine engine(traits);
    const Execution execution = engine.execute();
    run_at_new_addresses(engine, execution);
    CHECK(statistic(execution, "moved_replays") == 0 &&
          statistic(execution, "staged_replays") == (idle ? 16 : 0));
  }
}

TEST(a_plugins_arguments_are_rewritten_only_when_asked) {
  for (const int32_t move : {TENSORACLE_MOVE_AUTO, TENSORACLE_MOVE_ALWAYS, TENSORACLE_MOVE_NEVER}) {
    TestEngine engine(WITH(is.plugin = true; is.idle_kernels = 6));
    const Execution execution = engine.execute([&](auto& options) { options.move_graphs = move; });
    run_at_new_addresses(engine, execution);
    CHECK(statistic(execution, "replays") == 17);
    CHECK(statistic(execution, "moved_replays") == (move == TENSORACLE_MOVE_ALWAYS ? 17 : 0));
  }
}

TEST(an_engine_that_counts_its_calls_is_never_frozen) {
  TestEngine engine(WITH(is.counts = true));
  const Execution execution = engine.execute();
  std::set<float> results;
  for (int call = 0; call < 20; ++call) results.insert(run(execution, rows_of(1, 0))[0]);
  CHECK(results.size() == 20 && statistic(execution, "replays") == 0 &&
        statistic(execution, "captures") == 2);
}

TEST(an_engine_that_waits_or_reads_the_host_is_enqueued_and_not_captured_for_ever) {
  for (const Traits& traits : {WITH(is.waits = true), WITH(is.copies_from_host = true)}) {
    TestEngine engine(traits);
    const Execution execution = engine.execute();
    run_at_new_addresses(engine, execution);
    CHECK(statistic(execution, "enqueues") == 20 &&
          statistic(execution, "captures") == (traits.waits ? 3 : 1));
  }
}

TEST(a_capture_that_a_device_wide_wait_spoilt_is_tried_again) {
  TestEngine engine;
  int spoilt = 0;
  engine.hook = [&](const std::string& name) {
    if (name == "capture" && spoilt++ < 2) cuCtxSynchronize();
    return false;
  };
  const Execution execution = engine.execute();
  for (int call = 0; call < 10; ++call) CHECK(run(execution, rows_of(1, 1)) == answer_to(rows_of(1, 1)));
  CHECK(statistic(execution, "replays") == 5);
}

TEST(empty_misaligned_and_mixed_tensors_are_right) {
  TestEngine engine;
  const Execution execution = engine.execute();
  for (int call = 0; call < 6; ++call) {
    CHECK(run(execution, {}).empty());
    const Floats x = rows_of(5, float(call));
    const OnGpu odd_x(x, 4), odd_y(rows_of(5, 0), 8), y(rows_of(5, 0));
    launch(execution, {odd_x.binding(), odd_y.binding()}, nullptr);
    CHECK(odd_y.read(nullptr) == answer_to(x));
    launch(execution, {host_binding(x), y.binding()}, nullptr);
    CHECK(y.read(nullptr) == answer_to(x));
  }
}

TEST(calls_on_different_streams_run_in_order) {
  TestEngine engine;
  const Execution execution = engine.execute();
  const TestStream one, other;
  const OnGpu a(rows_of(2, 1)), b(rows_of(2, 0));
  Floats expected = rows_of(2, 1);
  const std::vector<CUstream> streams{one.handle, nullptr, other.handle};
  for (size_t call = 0; call < 12; ++call) {
    launch(execution, {(call % 2 ? b : a).binding(), (call % 2 ? a : b).binding()}, streams[call % 3]);
    expected = answer_to(expected);
  }
  CHECK(a.read(other.handle) == expected);
}

TEST(contexts_and_graphs_stay_bounded_as_shapes_come_and_go) {
  TestEngine engine(WITH(is.compiles_kernels = true));
  const Execution execution = engine.execute();
  for (int call = 0; call < 4000; ++call) {
    const Floats x = rows_of(call < 2000 ? 1 + call % 12 : 20 + call % 12, 1);
    CHECK(run(execution, x) == answer_to(x));
    CHECK(engine.contexts <= 9);
  }
  // Eight dedicated contexts twice over, and general contexts that were replaced after their changes of
  // shape.
  CHECK(std::count(engine.strategies.begin(), engine.strategies.end(), TENSORACLE_STRATEGY_EAGER) == 16);
  CHECK(std::count(engine.strategies.begin(), engine.strategies.end(), TENSORACLE_STRATEGY_NONE) >= 2);
  CHECK(statistic(execution, "graphs") == 8);
}

TEST(a_shape_tensors_values_select_the_shape_the_context_and_the_graph) {
  TestEngine engine(WITH(is.shape_tensor = true));
  const Execution execution = engine.execute();
  const Floats x = rows_of(6, 1);
  for (int call = 0; call < 24; ++call) {
    const int32_t rows = call / 4 % 2 ? -1 : 2;
    std::vector bindings{host_binding(x), count_of(rows), host_binding({})};
    Floats bits(1);
    std::memcpy(bits.data(), &rows, sizeof rows);
    const OnGpu on_gpu(bits);
    if (call % 2) {
      bindings[1].data = on_gpu.data;
      bindings[1].on_host = 0;
    }
    detail::call(tensoracle_execution_prepare, execution.get(), bindings.data(), 3, nullptr);
    CHECK(bindings[2].shape[0] == (rows < 0 ? 6 : 2));
    Floats y = rows_of(bindings[2].shape[0], 0);
    bindings[2] = host_binding(y);
    launch(execution, bindings, nullptr);
    CHECK(y == answer_to(rows_of(rows < 0 ? 6 : 2, 1)));
  }
  CHECK(statistic(execution, "graphs") == 2 && statistic(execution, "replays") == 18);
  CHECK_REFUSED(launch(execution, {host_binding(x), count_of(9), host_binding(x)}, nullptr),
                "input 'extra' holds (9,); this engine accepts (-1,) to (8,). Widen");
}

TEST(an_aliased_output_starts_as_a_copy_or_updates_its_input_in_place) {
  TestEngine engine(WITH(is.in_place = true));
  const Execution execution = engine.execute();
  run_at_new_addresses(engine, execution);
  CHECK(statistic(execution, "moved_replays") == 17);
  Floats expected = rows_of(2, 1), on_host = expected;
  const OnGpu state(expected), odd_state(expected, 4), source(expected), result(expected);
  for (int call = 0; call < 6; ++call) {
    for (const tensoracle_binding& both : {state.binding(), odd_state.binding(), host_binding(on_host)})
      launch(execution, {both, both}, nullptr);
    launch(execution, {source.binding(), result.binding()}, nullptr);
    CHECK(run(execution, expected) == answer_to(expected));
    expected = answer_to(expected);
  }
  CHECK(state.read(nullptr) == expected && odd_state.read(nullptr) == expected && on_host == expected);
  CHECK(source.read(nullptr) == rows_of(2, 1) && result.read(nullptr) == answer_to(rows_of(2, 1)));
  tensoracle_binding overlapping = state.binding();
  overlapping.data = state.data + 1;
  CHECK_REFUSED(launch(execution, {state.binding(), overlapping}, nullptr), "shares memory with 'x'");
}

TEST(the_raw_level_runs_only_after_shapes_were_accepted) {
  TestEngine engine(WITH(is.compiles_kernels = true; is.shape_tensor = true));
  const Execution execution = engine.execute();
  const OnGpu x(rows_of(3, 1)), y(rows_of(2, 0));
  const auto enqueue = [&](size_t count) {
    const tensoracle_binding both[] = {x.binding("x"), y.binding("y")};
    detail::call(tensoracle_execution_enqueue, execution.get(), both, count, nullptr);
  };
  const auto set = [&](int32_t rows, size_t count) {
    const tensoracle_binding both[] = {x.binding("x"), count_of(rows)};
    detail::call(tensoracle_execution_set_shapes, execution.get(), both, count);
  };
  tensoracle_binding found = y.binding();
  const auto describe = [&] { detail::call(tensoracle_execution_get_tensor, execution.get(), "y", &found); };
  CHECK_REFUSED(enqueue(2), "set_input_shapes must succeed");
  for (const auto& [rows, count, why] :
       {std::tuple{2, 1, "'extra' has no values"}, {9, 2, "holds (9,)"}, {4, 2, "callback"}}) {
    set(2, 2);
    CHECK_REFUSED(set(rows, static_cast<size_t>(count)), why);
    CHECK_REFUSED(enqueue(2), "set_input_shapes must succeed");
    CHECK_REFUSED(describe(), "varies");
  }
  set(2, 2);
  describe();
  CHECK_REFUSED(enqueue(1), "'y' has no address");
  enqueue(2);
  CHECK(found.shape[0] == 2 && y.read(nullptr) == answer_to(rows_of(2, 1)));
  CHECK(engine.strategies.back() == TENSORACLE_STRATEGY_LAZY);
}

TEST(the_raw_level_wants_one_address_for_an_aliased_pair) {
  TestEngine engine(WITH(is.in_place = true));
  const Execution execution = engine.execute();
  const OnGpu x(rows_of(3, 1)), y(rows_of(3, 0));
  tensoracle_binding both[] = {x.binding("x"), y.binding("y")};
  const auto enqueue = [&] { detail::call(tensoracle_execution_enqueue, execution.get(), both, 2, nullptr); };
  detail::call(tensoracle_execution_set_shapes, execution.get(), both, 1);
  CHECK_REFUSED(enqueue(), "output 'y' updates input 'x' in place; give both one address");
  both[1] = x.binding("y");
  enqueue();
  CHECK(x.read(nullptr) == answer_to(rows_of(3, 1)));
}

TEST(a_capture_at_the_raw_level_runs_nothing) {
  TestEngine engine;
  const Execution execution = engine.execute();
  const OnGpu x(rows_of(3, 1)), y(rows_of(3, 0)), later(rows_of(3, 0));
  tensoracle_binding both[] = {x.binding("x"), y.binding("y")};
  void* graph = nullptr;
  const auto capture = [&] { detail::call(tensoracle_execution_capture, execution.get(), both, 2, &graph); };
  CHECK_REFUSED(capture(), "enqueue must run");
  detail::call(tensoracle_execution_set_shapes, execution.get(), both, 1);
  detail::call(tensoracle_execution_enqueue, execution.get(), both, 2, nullptr);
  both[1] = later.binding("y");
  capture();
  CHECK(graph && later.read(nullptr) == rows_of(3, 0));
  const device_scope scope(0);
  cuGraphDestroy(static_cast<CUgraph>(graph));
}

TEST(an_output_whose_shape_depends_on_the_data_is_refused_by_name) {
  TestEngine engine(WITH(is.data_dependent = true));
  CHECK_REFUSED(engine.execute(), "output 'y' has a shape that depends on the data");
  CHECK(engine.contexts == 0);
}

TEST(executions_of_two_engines_take_turns_in_one_activation_buffer) {
  TestEngine one, other;
  using Memory = detail::owned<tensoracle_activations, tensoracle_activations_destroy>;
  Memory memory(detail::result_of<tensoracle_activations*>(tensoracle_activations_create, 0, 100));
  const auto share = [&](auto& options) { options.activations = memory.get(); };
  CHECK_REFUSED(one.execute(share), "has 100 bytes; this engine needs 1024");
  memory.reset(detail::result_of<tensoracle_activations*>(tensoracle_activations_create, 0, 1024));
  const Execution first = one.execute(share), second = other.execute(share);
  memory.reset();
  const TestStream left, right;
  const OnGpu a(rows_of(2, 1)), b(rows_of(2, 0));
  Floats expected = rows_of(2, 1);
  for (int call = 0; call < 6; ++call) {
    launch(first, {a.binding(), b.binding()}, left.handle);
    launch(second, {b.binding(), a.binding()}, right.handle);
    expected = answer_to(answer_to(expected));
  }
  CHECK(a.read(right.handle) == expected);
}

TEST(samples_are_checked_once_and_through_replay_too) {
  const auto check = [](TestEngine& engine) {
    detail::call(tensoracle_engine_check_samples, engine.engine.get());
  };
  TestEngine sound(WITH(is.sample = true)), faulty(WITH(is.sample = true; is.wrong_in_graphs = true));
  for (int time = 0; time < 2; ++time) {
    check(sound.load());
    CHECK(sound.runs == 3 && sound.contexts == 0);
    CHECK_REFUSED(check(faulty.load()), "in sample 0, replayed as a CUDA graph, output 'y' is wrong");
  }
}
