// Shapes that an entry's samples did not run are checked before they serve.
#include "execution/test_backend.hpp"
#include "tensoracle/c/reference.h"

namespace {

using namespace tensoracle;
using namespace tensoracle::test;

Traits wrong_at_seven(bool independent_rows) {
  Traits traits;
  traits.compiles_kernels = traits.reference = true;
  traits.independent_rows = independent_rows;
  traits.wrong_rows = 7;
  return traits;
}

Execution checked_execution(TestEngine& engine) {
  if (!engine.engine) engine.load();
  detail::call(tensoracle_engine_check_samples, engine.engine.get());
  return engine.execute();
}

bool answers_rightly(const Execution& execution, int64_t rows) {
  return run(execution, rows_of(rows, 5)) == answer_to(rows_of(rows, 5));
}

// It computes what the engine should.
struct LiveSource {
  void lend_to(TestEngine& engine) {
    tensoracle_source table{};
    table.struct_size = sizeof table;
    table.user = this;
    table.answer = [](void* user, const char* query, tensoracle_answer* answer) -> int {
      LiveSource& self = *static_cast<LiveSource*>(user);
      const core::Json asked = core::Json::parse(query);
      ++self.questions;
      const Floats x = rows_of(asked["inputs"]["x"][0], asked["attempt"]);
      const Floats y = asked["attempt"] < self.wrong_attempts ? x : answer_to(x);
      tensoracle_binding tensors[] = {host_binding(x), host_binding(y)};
      tensors[0].name = "x";
      tensors[1].name = "y";
      return self.fails ? 1 : tensoracle_answer_set(answer, tensors, 2, kRule, nullptr);
    };
    table.release = [](void* user) { ++static_cast<LiveSource*>(user)->releases; };
    detail::call(tensoracle_engine_set_source, engine.load().engine.get(), &table);
  }

  int questions = 0, releases = 0, wrong_attempts = 0;
  bool fails = false;
};

TEST(a_new_batch_size_is_compared_with_the_stored_rows) {
  TestEngine engine(wrong_at_seven(true));
  const Execution execution = checked_execution(engine);
  for (const int64_t rows : {1, 2, 3, 6, 8, 64}) CHECK(answers_rightly(execution, rows));
  for (int call = 0; call < 4; ++call)
    CHECK_REFUSED(run(execution, rows_of(7, 0)), "for the inputs 'x' (7, 4), so it does not run them");
  CHECK(answers_rightly(execution, 8));
}

TEST(rows_that_the_source_mixes_are_not_repeated) {
  TestEngine engine(wrong_at_seven(false));
  const Execution execution = checked_execution(engine);
  const int before = engine.runs;
  CHECK(answers_rightly(execution, 5) && engine.runs == before + 1);
}

TEST(a_shape_is_checked_again_when_its_kernels_are_specialized) {
  Traits traits = wrong_at_seven(true);
  traits.wrong_if_specialized = true;
  TestEngine engine(traits);
  const Execution execution = checked_execution(engine);
  CHECK(answers_rightly(execution, 7) && answers_rightly(execution, 7));
  CHECK_REFUSED(run(execution, rows_of(7, 0)), "gives wrong answers");
}

TEST(a_shape_is_checked_as_a_graph_before_it_is_replayed) {
  Traits traits = wrong_at_seven(true);
  traits.wrong_if_replayed = true;
  TestEngine engine(traits);
  const Execution execution = checked_execution(engine);
  CHECK(answers_rightly(execution, 7) && answers_rightly(execution, 7));
  CHECK_REFUSED(run(execution, rows_of(7, 0)), "gives wrong answers");
}

TEST(the_raw_level_checks_both_kinds_of_kernel_when_shapes_are_set) {
  Traits traits = wrong_at_seven(true);
  traits.wrong_if_specialized = true;
  TestEngine engine(traits);
  const Execution execution = checked_execution(engine);
  const auto set_rows = [&](int64_t rows) {
    tensoracle_binding x = host_binding(rows_of(rows, 0));
    x.name = "x";
    detail::call(tensoracle_execution_set_shapes, execution.get(), &x, size_t{1});
  };
  set_rows(6);
  CHECK_REFUSED(set_rows(7), "gives wrong answers");
}

TEST(a_live_source_checks_any_shape_once_and_later_processes_ask_nothing) {
  const TemporaryFolder cache;
  for (const int questions : {2 + 3, 0}) {
    LiveSource source;
    TestEngine engine(wrong_at_seven(false), cache.path);
    source.lend_to(engine);
    Execution execution = checked_execution(engine);
    for (int call = 0; call < 6; ++call) CHECK(answers_rightly(execution, 5));
    CHECK_REFUSED(run(execution, rows_of(7, 0)), "output 'y' has a relative error of");
    CHECK(source.questions == questions);
    execution.reset();
    engine.close();
    CHECK(source.releases == 1);
  }
}

TEST(live_weights_are_judged_by_the_source_alone) {
  Traits traits = wrong_at_seven(true);
  traits.live_weights = true;
  LiveSource right, wrong;
  wrong.wrong_attempts = 1;
  TestEngine served(traits), refused(traits), alone(traits);
  right.lend_to(served);
  wrong.lend_to(refused);
  CHECK(answers_rightly(checked_execution(served), 3) && right.questions >= 1);
  CHECK_REFUSED(checked_execution(refused), "gives wrong answers");
  CHECK_REFUSED(checked_execution(alone), "gave no answer");
  traits.weights_bound = false;
  CHECK_REFUSED(TestEngine(traits).load(), "cannot run without it");
}

TEST(one_unlucky_set_of_values_takes_no_shape_out_of_service) {
  LiveSource source;
  TestEngine engine(wrong_at_seven(false));
  source.wrong_attempts = 2;
  source.lend_to(engine);
  CHECK(answers_rightly(checked_execution(engine), 5) && source.questions == 3);
}

TEST(an_interrupted_check_is_made_again) {
  LiveSource source;
  TestEngine engine(wrong_at_seven(false));
  source.fails = true;
  source.lend_to(engine);
  const Execution execution = checked_execution(engine);
  CHECK_REFUSED(run(execution, rows_of(7, 0)), "callback");
  source.fails = false;
  CHECK_REFUSED(run(execution, rows_of(7, 0)), "gives wrong answers");
}

TEST(the_answers_of_earlier_weights_do_not_judge_a_changed_engine) {
  TestEngine engine(wrong_at_seven(true));
  const Execution execution = checked_execution(engine);
  const auto change = [&](int (*callback)(void*, int32_t*)) {
    return tensoracle_engine_change(engine.engine.get(), callback, nullptr, nullptr);
  };
  CHECK(change([](void*, int32_t*) { return 1; }) == TENSORACLE_CALLBACK_FAILED);
  CHECK_REFUSED(run(execution, rows_of(7, 0)), "gives wrong answers");
  CHECK(change([](void*, int32_t*) { return 0; }) == TENSORACLE_OK);
  CHECK(run(execution, rows_of(7, 0)).size() == 7 * kWidth);
}

TEST(a_callers_own_verdict_is_kept_beside_the_entry) {
  const TemporaryFolder cache;
  TestEngine one(wrong_at_seven(true), cache.path), other(wrong_at_seven(true), cache.path);
  checked_execution(one);
  other.load();
  const auto recalled = [&](const char* claim) {
    return std::string(document::from(tensoracle_engine_recall, other.engine.get(), claim).json());
  };
  detail::call(tensoracle_engine_remember, one.engine.get(), "steps", "it drifts");
  CHECK(recalled("steps").find("it drifts") != std::string::npos);
  CHECK(recalled("others").find("null") != std::string::npos);
}

TEST(an_entry_that_failed_on_an_example_is_refused_until_one_passes) {
  const TemporaryFolder cache;
  LiveSource source;
  TestEngine with_source(wrong_at_seven(true), cache.path), alone(wrong_at_seven(true), cache.path);
  source.lend_to(with_source);
  checked_execution(with_source);
  detail::call(tensoracle_engine_record_example, with_source.engine.get(), "it overflows");
  CHECK_REFUSED(checked_execution(alone), "it overflows");
  checked_execution(with_source);
  detail::call(tensoracle_engine_record_example, with_source.engine.get(), nullptr);
  CHECK(answers_rightly(checked_execution(alone), 2));
}

}  // namespace
