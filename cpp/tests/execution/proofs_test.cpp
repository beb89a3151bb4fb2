// Joining rows and padding are proved harmless before they are done.
#include "execution/test_backend.hpp"

namespace {

using namespace tensoracle;
using namespace tensoracle::test;

Traits bucketed(bool mixes_rows) {
  Traits traits;
  traits.buckets = {4, 16};
  traits.mixes_rows = mixes_rows;
  return traits;
}

Execution padding_execution(TestEngine& engine) {
  return engine.execute([](tensoracle_execution_options& options) { options.pad = R"({"x": 0})"; });
}

document rows_verdict(TestEngine& engine) {
  return document::from(tensoracle_engine_check_rows, engine.load().engine.get(), R"(["x"])");
}

TEST(padding_that_reaches_the_answer_is_refused_with_the_output_and_the_axis) {
  const TemporaryFolder cache;
  for (const bool proves : {true, false}) {
    TestEngine engine(bucketed(true), cache.path);
    CHECK_REFUSED(padding_execution(engine),
                  "with filling along axis 0 of 'x', output 'y' has a relative error");
    CHECK((engine.runs > 0) == proves);
  }
}

TEST(harmless_padding_is_proved_once_for_all_processes) {
  const TemporaryFolder cache;
  for (const bool proves : {true, false}) {
    TestEngine engine(bucketed(false), cache.path);
    const Execution execution = padding_execution(engine);
    CHECK((engine.runs > 0) == proves);
    CHECK(run(execution, rows_of(3, 1)) == answer_to(rows_of(3, 1)));
  }
}

TEST(rows_are_run_together_and_apart_once_for_all_processes) {
  for (const bool mixes : {true, false}) {
    const TemporaryFolder cache;
    for (const bool proves : {true, false}) {
      TestEngine engine(bucketed(mixes), cache.path);
      const document verdict = rows_verdict(engine);
      CHECK(verdict.integer("/independent") == !mixes && (engine.runs > 0) == proves);
      CHECK((verdict.string("/why").find("when the other rows change") == 0) == mixes);
    }
  }
}

TEST(rows_that_the_source_has_shown_to_be_independent_need_no_run) {
  Traits traits;
  traits.reference = traits.independent_rows = true;
  TestEngine engine(traits);
  CHECK(rows_verdict(engine).integer("/independent") == 1 && engine.runs == 0);
}

}  // namespace
