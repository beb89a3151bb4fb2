// What a program's formulas come to for one call's shapes. Nothing here touches a GPU.
#pragma once

#include "program/program.hpp"

namespace tensoracle::core {

struct ShapedLaunch {
  tensoracle_launch how{};                     // but for the device and the stream
  std::vector<tensoracle_argument> arguments;  // but for the addresses
};

// The shapes that are known before any step: the constants'. The others are empty.
std::vector<Shape> constant_shapes(const Program& program);

// Gives a value its shape. Throws unless it has the declared rank, and fits the value's memory.
void set_value_shape(const Program& program, size_t value, Shape shape, std::vector<Shape>& shapes);

// Sets the shapes of the step's outputs. Throws TENSORACLE_INVALID_ARGUMENT, naming the operator, for shapes
// that it does not take.
ShapedLaunch shape_launch(const Program& program, const LaunchStep& step, std::vector<Shape>& shapes);

}  // namespace tensoracle::core
