#include "abi/log.hpp"

#include <atomic>
#include <cstdio>
#include <cstdlib>

namespace {

std::atomic<tensoracle_log_sink> installed{nullptr};

tensoracle_log_level default_threshold() {
  const char* value = std::getenv("TENSORACLE_LOG");
  const std::string_view wanted = value ? value : "";
  return wanted == "debug"  ? TENSORACLE_LOG_DEBUG
         : wanted == "info" ? TENSORACLE_LOG_INFO
                            : TENSORACLE_LOG_WARNING;
}

}  // namespace

void tensoracle_set_log_sink(tensoracle_log_sink sink) { installed = sink; }

void tensoracle_log(tensoracle_log_level level, const char* message) {
  if (!message) return;
  if (const tensoracle_log_sink sink = installed) return sink(level, message);
  if (level >= default_threshold()) std::fprintf(stderr, "tensoracle: %s\n", message);
}
