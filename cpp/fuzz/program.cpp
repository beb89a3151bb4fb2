// A program's steps: reading them, planning their memory and working out their shapes. Run it from the
// repository's root. An input is the section "program", or an engine file that has one, so
// packages/core/tests/data seeds it. The other sections are those of the stored program there.
#include <cstdlib>

#include "program/shaped_launch.hpp"
#include "store/engine_file.hpp"

using namespace tensoracle::core;

namespace {

void shape_every_step(const Program& program, int64_t size) {
  std::vector<Shape> shapes = constant_shapes(program);
  const auto give_shape = [&](size_t value) {
    set_value_shape(program, value, Shape(static_cast<size_t>(program.values[value].rank), size), shapes);
  };
  for (size_t index = 0; index < program.tensors.size() && program.tensors[index].input; ++index)
    give_shape(index);
  for (const auto& step : program.steps) {
    if (const auto* const launch = std::get_if<LaunchStep>(&step)) {
      shape_launch(program, *launch, shapes);
    } else {
      for (const auto& output : std::get<PlanStep>(step).outputs) give_shape(output.second);
    }
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const EngineFile stored(File("packages/core/tests/data/version2.engine"), "engine");
  std::string_view source(reinterpret_cast<const char*>(data), size);
  if (const size_t start = source.find("{\"tensors\": "); start != source.npos)
    source = source.substr(start, source.find('\0', start) - start);
  try {
    const Program program = read_program([&](const std::string& name) -> std::optional<std::string_view> {
      if (name == "program") return source;
      return stored.has_section(name) ? std::optional(stored.section(name)) : std::nullopt;
    });
    for (const ProgramValue& value : program.values) {
      const bool is_planned = value.place == ProgramValue::Place::activations;
      if (is_planned && value.offset + value.bytes > program.activation_bytes) std::abort();
    }
    for (const int64_t each : {int64_t{4}, int64_t{0}, int64_t{1} << 40}) shape_every_step(program, each);
  } catch (const Error&) {
  }
  return 0;
}
