// Buckets, padding, warming up, and state.
#include <cuda.h>

#include <cmath>
#include <numeric>

#include "cuda/blocks.hpp"
#include "driver/test_driver.h"
#include "execution/test_backend.hpp"
#include "signature/patterns.hpp"
#include "tensor/element.hpp"
#include "tensoracle/gpu.hpp"

using namespace tensoracle;
using namespace tensoracle::test;

namespace {

Traits bucketed(std::vector<int64_t> sizes) {
  Traits traits;
  traits.buckets = std::move(sizes);
  traits.compiles_kernels = true;
  return traits;
}

Execution padding(TestEngine& engine, const char* pad) {
  return engine.execute([&](auto& options) { options.pad = pad; });
}

Execution keeping(TestEngine& engine, const char* state) {
  return engine.execute([&](auto& options) { options.state = state; });
}

void warm_up(const Execution& execution) {
  while (detail::result_of<size_t>(tensoracle_execution_warm_up, execution.get())) {
  }
}

tensoracle_binding left_out() { return detail::make_binding({}); }

}  // namespace

TEST(every_bucket_keeps_its_context_and_its_graph) {
  TestEngine engine(bucketed({1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12}));
  const Execution execution = engine.execute();
  for (int round = 0; round < 4; ++round) {
    for (int64_t rows = 12; rows > 0; --rows)
      CHECK(run(execution, rows_of(rows, 1)) == answer_to(rows_of(rows, 1)));
  }
  CHECK(statistic(execution, "contexts") == 12 && statistic(execution, "enqueues") == 12);
}

TEST(without_pad_a_call_between_buckets_takes_the_range) {
  TestEngine engine(bucketed({2, 8}));
  CHECK(run(engine.execute(), rows_of(3, 1)) == answer_to(rows_of(3, 1)) && engine.last_rows == 3);
}

TEST(a_padded_call_is_filled_to_the_next_bucket_and_cut_back) {
  for (const bool in_place : {false, true}) {
    Traits traits = bucketed({32, 2, 8});
    traits.in_place = in_place;
    TestEngine engine(traits);
    const Execution execution = padding(engine, R"({"*": 7, "x": -2.5})");
    CHECK(run(execution, rows_of(3, 1)) == answer_to(rows_of(3, 1)) && engine.last_rows == 8);
    CHECK(Floats(engine.last_x + 3 * kWidth, engine.last_x + 8 * kWidth) ==
          Floats(5 * kWidth, in_place ? -4.0f : -2.5f));
    for (int64_t rows = 0; rows <= 40; ++rows) {
      const OnGpu x(rows_of(rows + 1, 5)), y(rows_of(rows + 1, 0));
      launch(execution, {x.binding(), y.binding()}, nullptr);
      CHECK(y.read(nullptr) == answer_to(rows_of(rows + 1, 5)));
      CHECK(run(execution, rows_of(rows, 2)) == answer_to(rows_of(rows, 2)));
    }
    CHECK(engine.last_rows == 41 || engine.last_rows == 40);
  }
}

TEST(after_warming_up_no_padded_call_reaches_the_backend_or_allocates) {
  for (const int moves : {TENSORACLE_MOVE_ALWAYS, TENSORACLE_MOVE_NEVER}) {
    const TemporaryFolder cache;
    TestEngine engine(bucketed({2, 8, 64}), cache.path);
    const Execution execution = engine.execute([&](auto& options) {
      options.pad = R"({"x": 0})";
      options.move_graphs = moves;
    });
    warm_up(execution);
    const int resources = test_driver_live();
    int callbacks = 0;
    engine.hook = [&](const std::string&) { return ++callbacks == 0; };
    for (int64_t rows = 1; rows <= 64; ++rows)
      CHECK(run(execution, rows_of(rows, 3)) == answer_to(rows_of(rows, 3)));
    CHECK(callbacks == 0 && statistic(execution, "replays") == 64 && test_driver_live() == resources);
    engine.hook = nullptr;
    // The generic ones, those of the three buckets, and the two shapes that prove the padding.
    CHECK(TestEngine(engine.traits, cache.path).load().kernels == engine.kernels &&
          engine.kernels.size() == 6);
  }
}

TEST(padding_that_cannot_be_right_is_refused) {
  TestEngine engine(bucketed({2, 8})), plain;
  CHECK_REFUSED(padding(plain, R"({"x": 0})"), "no buckets");
  CHECK_REFUSED(padding(engine, "{}"), "no value for 'x'");
  CHECK_REFUSED(padding(engine, R"({"y": 0})"), "pad names 'y'");
  CHECK_REFUSED(padding(engine, R"({"x": 1e300})"), "no float32");
  CHECK_REFUSED(padding(engine, "[0]"), "pad is malformed");
  Traits traits = bucketed({2, 8});
  traits.halves = true;
  TestEngine halving(traits);
  CHECK_REFUSED(padding(halving, R"({"x": 0})"), "cannot cut output 'y'");
  CHECK_REFUSED(run(padding(engine, R"({"x": 0})"), rows_of(65, 0)), "accepts (0, 4) to (64, 4).");
}

TEST(a_corner_is_copied_at_any_rank) {
  const device_scope scope(0);
  const core::Shape outer{3, 4, 2, 5, 3};
  for (int smaller = 0; smaller < 32; ++smaller) {
    core::Shape shape = outer;
    for (size_t axis = 0; axis < 5; ++axis) shape[axis] -= smaller >> axis & 1;
    Floats dense(static_cast<size_t>(std::accumulate(shape.begin(), shape.end(), 1, std::multiplies<>())));
    std::iota(dense.begin(), dense.end(), 1.0f);
    Floats expected(360);
    auto next = dense.begin();
    for (int64_t index = 0; index < 360; ++index) {
      bool inside = true;
      int64_t rest = index;
      for (size_t axis = 5; axis-- > 0; rest /= outer[axis])
        inside = inside && rest % outer[axis] < shape[axis];
      expected[static_cast<size_t>(index)] = inside ? *next++ : 0;
    }
    const OnGpu from(dense), larger(Floats(360)), back(Floats(dense.size()));
    core::cuda::copy_corner(core::cuda::Toward::corner, from.data, shape, larger.data, outer, 4, nullptr);
    core::cuda::copy_corner(core::cuda::Toward::dense, back.data, shape, larger.data, outer, 4, nullptr);
    CHECK(larger.read(nullptr) == expected && back.read(nullptr) == dense);
  }
}

TEST(a_fill_has_the_bits_of_its_type) {
  using core::encode_element;
  CHECK(encode_element(-1.5, TENSORACLE_FLOAT16) == 0xbe00u &&
        encode_element(65504, TENSORACLE_FLOAT16) == 0x7bffu);
  CHECK(encode_element(6e-8, TENSORACLE_FLOAT16) == 1u && !encode_element(65520, TENSORACLE_FLOAT16));
  CHECK(encode_element("-inf", TENSORACLE_BFLOAT16) == 0xff80u &&
        encode_element(0.1, TENSORACLE_FLOAT32) == 0x3dcccccdu);
  CHECK(encode_element(-100, TENSORACLE_INT32) == 0xffffff9cu && encode_element(true, TENSORACLE_BOOL) == 1u);
  CHECK(!encode_element(0.5, TENSORACLE_INT64) && !encode_element("nan", TENSORACLE_INT8) &&
        !encode_element(2, TENSORACLE_BOOL));
  const device_scope scope(0);
  const OnGpu memory(Floats(4));
  for (const size_t element : {1, 2, 4, 8}) {
    const uint64_t bits = 0x0807060504030201;
    core::cuda::fill(memory.data, 16, element, bits, nullptr);
    memory.read(nullptr);
    for (size_t byte = 0; byte < 16; ++byte)
      CHECK(reinterpret_cast<uint8_t*>(memory.data)[byte] == byte % element + 1);
  }
}

TEST(a_pattern_carries_its_parts_over) {
  using Parts = std::vector<std::string>;
  CHECK(core::match_pattern("past.*.*", "past.3.key") == Parts({"3", "key"}));
  CHECK(core::match_pattern("*.k", "a.k.k") == Parts({"a.k"}) && !core::match_pattern("a*a", "a"));
  CHECK(core::fill_pattern("present.*.*", {"3", "key"}) == "present.3.key");
}

TEST(the_best_pattern_does_not_depend_on_their_order) {
  CHECK(core::best_pattern({"a*", "*b", "*"}, "ab") == "*b" &&
        core::best_pattern({"*b", "a*"}, "ab") == "*b");
  CHECK(core::best_pattern({"*a*b*", "ab"}, "ab") == "ab" && !core::best_pattern({"b*"}, "ab"));
}

TEST(state_feeds_the_next_call_and_every_step_is_a_replay) {
  for (const bool in_place : {false, true}) {
    Traits traits = bucketed({3});
    traits.in_place = in_place;
    TestEngine engine(traits);
    const Execution execution = keeping(engine, R"({"x": "y"})");
    warm_up(execution);
    const int64_t captures = statistic(execution, "captures");
    Floats expected = rows_of(3, 1), found(expected.size());
    launch(execution, {host_binding(expected), left_out()}, nullptr);
    for (int step = 0; step < 4; ++step) launch(execution, {left_out(), left_out()}, nullptr);
    launch(execution, {left_out(), host_binding(found)}, nullptr);
    for (int step = 0; step < 6; ++step) expected = answer_to(expected);
    CHECK(found == expected && statistic(execution, "replays") == 6 &&
          statistic(execution, "captures") == captures);
    CHECK(statistic(execution, "graphs") == (in_place ? 2 : 4));
    // A fresh state has the smallest shape.
    detail::call(tensoracle_execution_reset, execution.get());
    CHECK_REFUSED(launch(execution, {left_out(), host_binding(found)}, nullptr), "these inputs give (0, 4)");
  }
}

TEST(state_that_cannot_be_fed_is_refused) {
  Traits traits;
  traits.shape_tensor = true;
  TestEngine engine(traits);
  CHECK_REFUSED(keeping(engine, R"({"y": "x"})"), "state names 'y'");
  CHECK_REFUSED(keeping(engine, R"({"x": "z"})"), "the outputs are 'y'");
  CHECK_REFUSED(keeping(engine, R"({"x*": "y"})"), "each * on one side");
  CHECK_REFUSED(keeping(engine, R"({"extra": "y"})"), "shape tensor");
}

TEST(another_checkpoint_of_a_network_starts_with_its_kernels) {
  const TemporaryFolder cache;
  const auto kernels_at_load = [&](const char* checkpoint, int layers) {
    Traits traits = bucketed({2});
    traits.checkpoint = checkpoint;
    traits.layers = layers;
    TestEngine engine(traits, cache.path);
    const size_t found = engine.load().kernels.size();
    warm_up(engine.execute());
    return found;
  };
  CHECK(kernels_at_load("first", 1) == 0 && kernels_at_load("second", 1) == 3);
  CHECK(kernels_at_load("deeper", 2) == 0);
}
