// Reading a program from a file that may hold anything, and what its formulas come to.
#include <random>

#include "check.hpp"
#include "program/memory_plan.hpp"
#include "program/shaped_launch.hpp"
#include "store/engine_file.hpp"
#include "store/row_matching.hpp"

namespace program_reading {
namespace {

using namespace tensoracle;
using core::Json;

Json json_of(std::string_view text) { return core::parse_json(text, TENSORACLE_INVALID_ARGUMENT, "it"); }

const core::EngineFile& stored_program() {
  static const core::EngineFile file(
      core::File(TENSORACLE_REPOSITORY "/packages/core/tests/data/version2.engine"), "engine");
  return file;
}

// The stored program, with `value` at `pointer`, and one section replaced.
core::Program read_with(const char* pointer, const Json& value, const std::string& section = "",
                        std::string_view content = "") {
  Json program = json_of(stored_program().section("program"));
  program[Json::json_pointer(pointer)] = value;
  const std::string source = core::dump_json(program);
  return core::read_program([&](const std::string& name) -> std::optional<std::string_view> {
    if (name == "program" || name == section) return name == section ? content : source;
    return stored_program().has_section(name) ? std::optional(stored_program().section(name)) : std::nullopt;
  });
}

std::optional<int64_t> value_of(const char* terms) {
  return core::Formula(json_of(terms), {2}).evaluate({{7, 0}});
}

TEST(formulas_round_as_python_does_and_give_nothing_for_an_overflow) {
  CHECK(value_of(R"([[0, 0], 2, "cdiv"])") == 4 && value_of(R"([-7, 2, "cdiv"])") == -3);
  CHECK(value_of(R"([-7, 2, "//"])") == -4 && value_of(R"([-7, 2, "%"])") == 1 &&
        value_of(R"([7, -2, "%"])") == -1);
  CHECK(value_of(R"([3, [0, 0], "-", 1, "max", 9, "min"])") == 1);
  CHECK(!value_of(R"([1, [0, 1], "//"])") && !value_of(R"([9223372036854775807, 1, "+"])"));
  CHECK(!value_of(R"([-9223372036854775808, -1, "//"])") && !value_of(R"([4611686018427387904, 2, "*"])"));
}

TEST(every_index_formula_and_size_of_a_program_is_validated) {
  const std::tuple<const char*, const char*, const char*> faults[] = {
      {"/steps/0/inputs/in", "5", "a value is '5'"},
      {"/steps/0/inputs/in", "-1", "a value is '-1'"},
      {"/steps/0/inputs/in", "3", "step 0 reads value 3 too early"},
      {"/steps/0/outputs/out", "0", "step 0 writes over value 0"},
      {"/steps/2/outputs/out", "4", "step 2 writes over value 4"},
      {"/steps/2/outputs", "{}", "no step writes value 1"},
      {"/steps/2/plan", R"("plan/9")", "there is no section 'plan/9'"},
      {"/steps/1/bundle", "1", "a bundle is '1'"},
      {"/steps/1/kernel", R"("other")", "has no kernel 'other'"},
      {"/steps/1/arguments/3", R"({"value": 3})", "is given 4 arguments"},
      {"/steps/1/arguments/0", R"({"integer": [4096]})", "malformed"},
      {"/steps/1/arguments/2", R"({"value": 3})", "malformed"},
      {"/steps/1/grid", "[[1]]", "must have three sizes"},
      {"/steps/1/grid/0", R"([1, "+"])", "does not give one number"},
      {"/steps/1/grid/0", "[1, 2]", "does not give one number"},
      {"/steps/1/grid/0", R"([1, 2, "**"])", "has the term"},
      {"/steps/1/grid/0", "[[2, 2]]", "an axis is '2'"},
      {"/steps/1/outputs/0/shape/0", "[[3, 0]]", "reads value 3 before it is computed"},
      {"/steps/1/outputs/0/shape", "[[1]]", "a shape of another rank"},
      {"/steps/1/outputs/0/initial", "3", "cannot start as a copy"},
      {"/values/0/bytes", "1099511627776", "a value's size"},
      {"/values/0/rank", "9", "a rank is '9'"},
      {"/values/0/dtype", R"("text")", "no known type"},
      {"/values/1/dtype", R"("int32")", "cannot start as a copy"},
      {"/values/2/shape", "[2]", "has 4 bytes"},
      {"/tensors/1/name", R"("x")", "two tensors are named 'x'"},
      {"/tensors/1/lengths", R"([[0, "x"]])", "cannot be the length"},
      {"/profiles", "[{}]", "has no range"},
  };
  for (const auto& [pointer, value, words] : faults) {
    const std::string failure =
        test::failure_of([&, at = pointer, text = value] { read_with(at, json_of(text)); });
    test::check(failure.find(words) != failure.npos, (pointer + (": " + failure)).c_str(), __FILE__,
                __LINE__);
  }
  CHECK_FAILS(read_with("/steps", Json(core::kMaxProgramSteps + 1, Json())), "the limit is 4096");
  CHECK_FAILS(read_with("/steps/1/grid/0", Json(size_t{257}, Json(1))), "up to 256 terms");
}

TEST(a_programs_cubins_are_verified_and_must_fit_the_gpu) {
  const std::string section = "bundle/0/scale-generic-sm80-d93dea51.cubin";
  std::string changed(stored_program().section(section));
  changed.back() ^= 1;
  CHECK_FAILS(read_with("/note", 0, section, changed), "SHA-256");
  core::check_program_fits(read_with("/note", 0), "m", 120);
  CHECK_FAILS(core::check_program_fits(read_with("/note", 0), "m", 75), "this GPU is sm75");
}

TEST(shapes_that_a_launch_does_not_take_are_refused_before_it) {
  const auto shaped = [](const char* pointer, const char* value, const core::Shape& given) {
    const core::Program program = read_with(pointer, json_of(value));
    std::vector<core::Shape> shapes = core::constant_shapes(program);
    core::set_value_shape(program, 2, given, shapes);
    return core::shape_launch(program, std::get<core::LaunchStep>(program.steps[1]), shapes);
  };
  CHECK(shaped("/note", "0", {33, 4}).how.grid[0] == 2 &&
        shaped("/note", "0", {33, 4}).arguments[2].value.integer == 132);
  CHECK_FAILS(shaped("/note", "0", {2, 5}), "axis 1 of its input 'x' is 5 instead of 4");
  CHECK_FAILS(shaped("/note", "0", {65, 4}), "larger than at the largest");
  CHECK_FAILS(shaped("/values/1/bytes", "16", {2, 4}), "larger than at the largest");
  CHECK_FAILS(shaped("/steps/1/grid/0", "[-1]", {2, 4}), "a size of its grid would be -1");
  CHECK_FAILS(shaped("/steps/1/grid/0", R"([1, [2, 0], "%"])", {0, 4}), "divides by zero");
  CHECK_FAILS(shaped("/steps/1/outputs/0/shape/0", "[1]", {2, 4}), "cannot start as a copy");
}

TEST(values_that_are_in_use_together_never_overlap_and_others_share_memory) {
  CHECK(core::plan_memory({{0, 1, 1000}, {1, 2, 1000}, {2, 3, 1000}, {3, 4, 1000}}).size == 2048);
  std::mt19937 random(0);
  std::vector<core::Lifetime> blocks(200);
  for (core::Lifetime& block : blocks) {
    block.first = random() % 50;
    block = {block.first, block.first + random() % 6, random() % 5000};
  }
  const core::MemoryPlan plan = core::plan_memory(blocks);
  for (size_t one = 0; one < blocks.size(); ++one) {
    const uint64_t end = plan.offsets[one] + core::aligned_block(blocks[one].bytes);
    CHECK(plan.offsets[one] % 256 == 0 && end <= plan.size);
    for (size_t other = 0; other < blocks.size(); ++other) {
      const bool together =
          blocks[one].first <= blocks[other].last && blocks[other].first <= blocks[one].last;
      CHECK(one == other || !together || plan.offsets[other] < plan.offsets[one] ||
            plan.offsets[other] >= end);
    }
  }
}

TEST(rows_that_rounding_has_added_or_moved_pass_and_wrong_ones_do_not) {
  const Json record = json_of(R"({"tensors": {"y": {}}, "rule": {"source": "the source", "advice": "",
      "outputs": {"y": {"limit": 0.01, "scale": 1, "row_axis": 0}}}})");
  const auto passes = [&](std::vector<float> found) {
    std::vector<float> expected = {1, 2, 3, 4, 5, 6, 7, 8};
    const auto bind = [](std::vector<float>& values) {
      const auto rows = static_cast<int64_t>(values.size() / 2);
      return tensoracle_binding{sizeof(tensoracle_binding), "y", values.data(), {rows, 2}, 2,
                                TENSORACLE_FLOAT32,         1};
    };
    return core::judge(bind(found), bind(expected), record).passed;
  };
  CHECK(passes({1, 2, 3, 4, 5, 6, 7, 8.01f}) && passes({3, 4, 1, 2, 5, 6, 7, 8}));
  CHECK(passes({1, 2, 5, 6, 7, 8}) && passes({1, 2, 9, 9, 3, 4, 5, 6, 7, 8}));
  CHECK(!passes({}) && !passes({1, 2, 3, 4}) && !passes({2, 1, 4, 3, 5, 6, 7, 8}));
  CHECK(!passes({1, 2, 1, 2, 1, 2, 1, 2}) && !passes({1, 2, 3, 4, 5, 6, 7, 8, 1, 2, 3, 4}));
}

}  // namespace
}  // namespace program_reading
