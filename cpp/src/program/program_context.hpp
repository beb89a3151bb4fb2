// A program's execution context: one of the backend's for each plan, and its launches at the present shapes.
#pragma once

#include "program/loaded_program.hpp"
#include "program/shaped_launch.hpp"

namespace tensoracle::core {

// Its functions are the callbacks of c/backend.h of the same names, and throw their failures.
class ProgramContext {
 public:
  ProgramContext(const LoadedProgram& loaded, tensoracle_strategy strategy);

  void attach(int32_t profile, void* activations, void* stream);
  void set_shapes(tensoracle_binding* const* tensors);
  // 0, or what the first plan that failed returned.
  int enqueue(void* const* addresses, void* stream, int32_t capturing);

 private:
  using PlanContext = std::unique_ptr<void, std::function<void(void*)>>;

  void shape_plan(size_t plan, tensoracle_binding* const* tensors);
  int enqueue_plan(size_t plan, void* stream, int32_t capturing);
  void launch(const LaunchStep& step, size_t number, void* stream);

  const LoadedProgram& loaded_;
  const Program& program_;
  std::vector<PlanContext> contexts_;
  std::vector<ShapedLaunch> launches_;
  std::vector<Shape> shapes_;     // of each value
  std::vector<void*> addresses_;  // likewise
  std::vector<void*> plan_addresses_;
  void* spare_ = nullptr;
  bool shaped_ = false;
};

}  // namespace tensoracle::core
