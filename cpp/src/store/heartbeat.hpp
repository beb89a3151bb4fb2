#pragma once

#include <chrono>
#include <future>
#include <string>

#include "abi/log.hpp"
#include "identity/declaration.hpp"

namespace tensoracle::core {

// Logs that something is still going on, every TENSORACLE_HEARTBEAT seconds (30), for as long as it lives.
class Heartbeat {
 public:
  explicit Heartbeat(std::string activity) {
    const double seconds = environment_seconds("TENSORACLE_HEARTBEAT").value_or(30);
    if (seconds == 0 || seconds > 1e6) return;
    beating_ = std::async(std::launch::async, [activity = std::move(activity), seconds,
                                               stopped = stop_.get_future()] {
      for (int beat = 1;
           stopped.wait_for(std::chrono::duration<double>(seconds)) == std::future_status::timeout; ++beat) {
        log_info("still ", activity, " after ", static_cast<int64_t>(beat * seconds), " s");
      }
    });
  }
  ~Heartbeat() { stop_.set_value(); }

 private:
  std::promise<void> stop_;
  std::future<void> beating_;  // its destructor joins the thread
};

}  // namespace tensoracle::core
