#include "program/launch_timer.hpp"

#include "cuda/resources.hpp"
#include "execution/backend_calls.hpp"
#include "tensoracle/c/gpu.h"

namespace tensoracle::core {
namespace {

// Long enough for the host to issue a launch meanwhile, so that the events do not count its time.
constexpr uint32_t kLaunchStallMicroseconds = 200;

thread_local tensoracle_launch_report launch_report = nullptr;
thread_local void* launch_report_user = nullptr;

cuda::Event record_timed_event(CUstream stream) {
  CUevent made = nullptr;
  TENSORACLE_CUDA(cuEventCreate, &made, CU_EVENT_DEFAULT);
  cuda::Event event(made);
  TENSORACLE_CUDA(cuEventRecord, made, stream);
  return event;
}

}  // namespace

void time_launch_if_asked(const LaunchStep& step, CUstream stream, const std::function<void()>& issue) {
  if (!launch_report) return issue();
  tensoracle_gpu_pause(stream, kLaunchStallMicroseconds, nullptr);
  const cuda::Event start = record_timed_event(stream);
  issue();
  const cuda::Event end = record_timed_event(stream);
  TENSORACLE_CUDA(cuEventSynchronize, end.get());
  // cuda.h renames this function to one that drivers before CUDA 12.8 lack.
  using Elapsed = CUresult (*)(float*, CUevent, CUevent);
  const auto elapsed = reinterpret_cast<Elapsed>(cuda::symbol("cuEventElapsedTime"));
  float milliseconds = 0;
  cuda::check(elapsed(&milliseconds, start.get(), end.get()), "cuEventElapsedTime");
  BackendCalls::check(
      launch_report(launch_report_user, step.name.c_str(), step.kernel.c_str(), milliseconds));
}

}  // namespace tensoracle::core

void tensoracle_time_launches(tensoracle_launch_report report, void* user) {
  tensoracle::core::launch_report = report;
  tensoracle::core::launch_report_user = user;
}
