#include "program/shaped_launch.hpp"

namespace tensoracle::core {
namespace {

class LaunchShaper {
 public:
  LaunchShaper(const Program& program, const LaunchStep& step, std::vector<Shape>& shapes)
      : program_(program), step_(step), shapes_(shapes) {}

  ShapedLaunch shape() {
    for (const LaunchStep::Requirement& required : step_.requirements) {
      const int64_t found = number(required.found), expected = number(required.expected);
      if (found != expected) refuse(required.axis, " is ", found, " instead of ", expected);
    }
    for (const LaunchStep::Output& output : step_.outputs) shape_output(output);

    ShapedLaunch launch;
    for (const LaunchStep::Argument& argument : step_.arguments)
      launch.arguments.push_back(value_of(argument));
    launch.how.struct_size = sizeof launch.how;
    for (size_t axis = 0; axis < 3; ++axis) {
      launch.how.grid[axis] = extent(step_.extents[axis], "a size of its grid");
      launch.how.block[axis] = extent(step_.extents[3 + axis], "a size of its block");
    }
    launch.how.shared_memory = extent(step_.extents[6], "its shared memory");
    return launch;
  }

 private:
  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    std::string listed;
    for (const size_t value : step_.inputs)
      listed += text(listed.empty() ? "" : ", ", format_shape(shapes_[value]));
    fail(TENSORACLE_INVALID_ARGUMENT, "operator ", quote(step_.name), " does not take the shapes ", listed,
         ": ", parts...);
  }

  int64_t number(const Formula& formula) const {
    const std::optional<int64_t> result = formula.evaluate(shapes_);
    if (!result) refuse("one of its formulas overflows, or divides by zero");
    return *result;
  }

  uint32_t extent(const Formula& formula, const char* what) const {
    const int64_t size = number(formula);
    if (size < 0 || size > UINT32_MAX) refuse(what, " would be ", size);
    return static_cast<uint32_t>(size);
  }

  void shape_output(const LaunchStep::Output& output) {
    Shape shape;
    for (const Formula& size : output.shape) shape.push_back(number(size));
    const tensoracle_dtype dtype = program_.values[output.value].dtype;
    if (!bit_count(shape, dtype)) refuse("an output would have the shape ", format_shape(shape));
    if (output.copy_of && bit_count(shapes_[*output.copy_of], dtype) != bit_count(shape, dtype))
      refuse("an output of shape ", format_shape(shape), " cannot start as a copy of its input");
    set_value_shape(program_, output.value, std::move(shape), shapes_);
  }

  tensoracle_argument value_of(const LaunchStep::Argument& argument) const {
    tensoracle_argument made{TENSORACLE_ARGUMENT_ADDRESS, TENSORACLE_DTYPE_UNKNOWN, {}};
    if (const auto* const formula = std::get_if<Formula>(&argument)) {
      made.kind = TENSORACLE_ARGUMENT_SIGNED;
      made.value.integer = number(*formula);
    } else if (const auto* const real = std::get_if<double>(&argument)) {
      made.kind = TENSORACLE_ARGUMENT_REAL;
      made.value.real = *real;
    }
    return made;
  }

  const Program& program_;
  const LaunchStep& step_;
  std::vector<Shape>& shapes_;
};

}  // namespace

std::vector<Shape> constant_shapes(const Program& program) {
  std::vector<Shape> shapes;
  for (const ProgramValue& value : program.values) shapes.push_back(value.shape);
  return shapes;
}

void set_value_shape(const Program& program, size_t value, Shape shape, std::vector<Shape>& shapes) {
  const ProgramValue& declared = program.values[value];
  const std::optional<uint64_t> bits = bit_count(shape, declared.dtype);
  if (static_cast<int>(shape.size()) != declared.rank || !bits)
    refuse_program("value ", value, " has ", declared.rank, " axes, and gets the shape ",
                   format_shape(shape));
  if (declared.place == ProgramValue::Place::activations && *bits > 8 * declared.bytes) {
    fail(TENSORACLE_INVALID_ARGUMENT,
         "at these input shapes, a tensor between the engine's steps has the shape ", format_shape(shape),
         ", and so is larger than at the largest ones, for which it has ", declared.bytes,
         " bytes. Add a profile for these shapes, and rebuild.");
  }
  shapes[value] = std::move(shape);
}

ShapedLaunch shape_launch(const Program& program, const LaunchStep& step, std::vector<Shape>& shapes) {
  return LaunchShaper(program, step, shapes).shape();
}

}  // namespace tensoracle::core
