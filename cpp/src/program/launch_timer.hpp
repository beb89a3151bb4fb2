// The time of a program's launches, for a profile. See tensoracle_time_launches.
#pragma once

#include "cuda/driver.hpp"
#include "program/program.hpp"

namespace tensoracle::core {

// Calls `issue`. If this thread has asked for times, it also waits for that work, and reports its time.
void time_launch_if_asked(const LaunchStep& step, CUstream stream, const std::function<void()>& issue);

}  // namespace tensoracle::core
