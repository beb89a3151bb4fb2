// The TensorRT that this code is linked with: its name, its version and its messages.
#pragma once

#include <NvInferRuntime.h>

#include <list>

#include "tensoracle/c/log.h"
#include "tensoracle/detail/json.hpp"

#if !defined(TRT_MAJOR_RTX) && NV_TENSORRT_MAJOR * 100 + NV_TENSORRT_MINOR < 1016
#error "tensoracle needs TensorRT 10.16 or later, or TensorRT-RTX"
#endif

namespace tensoracle::detail {

#if defined(TRT_MAJOR_RTX)
inline constexpr bool is_rtx = true;
inline constexpr char backend_name[] = "tensorrt_rtx";
#elif defined(TENSORACLE_TENSORRT_LEAN)
inline constexpr bool is_rtx = false;
inline constexpr char backend_name[] = "tensorrt_lean";
#else
inline constexpr bool is_rtx = false;
inline constexpr char backend_name[] = "tensorrt";
#endif

// That of the loaded library, which need not be that of the headers.
inline std::string backend_version() {
  return std::to_string(getInferLibMajorVersion()) + '.' + std::to_string(getInferLibMinorVersion()) + '.' +
         std::to_string(getInferLibPatchVersion()) + '.' + std::to_string(getInferLibBuildVersion());
}

inline json describe_backend() {
  return json::object{{"name", backend_name}, {"version", backend_version()}};
}

// Collects the errors that TensorRT reports on this thread while it lives.
class complaints {
 public:
  // What else reaches the log: everything, only warnings, or nothing.
  enum manner { logged, quiet, silent };

  explicit complaints(manner how = quiet) : outer_(std::exchange(current_, this)), how_(how) {}
  ~complaints() { current_ = outer_; }
  complaints(const complaints&) = delete;
  complaints& operator=(const complaints&) = delete;

  // `summary`, followed by TensorRT's own words.
  error explain(tensoracle_status status, const std::string& summary) const {
    return error(status, summary + (text.empty() ? ", and gave no reason" : ':' + text));
  }

  static void report(tensoracle_log_level level, const char* message) noexcept {
    if (current_ && message && level >= TENSORACLE_LOG_ERROR) {
      try {
        current_->text.append("\n  ").append(message);
        if (current_->how_ == quiet) level = TENSORACLE_LOG_DEBUG;
      } catch (...) {  // It is logged instead.
      }
    }
    tensoracle_log(current_ && current_->how_ == silent ? TENSORACLE_LOG_DEBUG : level, message);
  }

  std::string text;
  std::string remarks;  // the totals that a builder logs

 private:
  friend class listener;
  struct record {
    nvinfer1::ErrorCode code;
    std::string description;
  };

  // What the error recorder tells of. A list, since a description must stay where it is.
  std::list<record> records_;
  static inline thread_local complaints* current_ = nullptr;
  complaints* outer_;
  manner how_;
};

// TensorRT keeps to the first logger of a process, which may be Python's or the application's. Errors are
// therefore taken from an error recorder, which belongs to each builder and runtime. All threads share it, so
// it holds the errors of the asking thread's innermost `complaints`.
class listener final : public nvinfer1::ILogger, public nvinfer1::IErrorRecorder {
 public:
  // Never destroyed: an engine in a static variable may outlive any other static.
  static listener& instance() {
    static listener* const one = new listener;
    return *one;
  }

  void log(Severity severity, const char* message) noexcept override {
    if (severity == Severity::kVERBOSE) return;
    try {
      if (severity == Severity::kINFO && complaints::current_ && message &&
          std::string_view(message).rfind("Total ", 0) == 0)
        complaints::current_->remarks.append(message).push_back('\n');
    } catch (...) {  // It is still logged.
    }
    complaints::report(severity <= Severity::kERROR     ? TENSORACLE_LOG_ERROR
                       : severity == Severity::kWARNING ? TENSORACLE_LOG_WARNING
                                                        : TENSORACLE_LOG_DEBUG,
                       message);
  }
  bool reportError(nvinfer1::ErrorCode code, ErrorDesc description) noexcept override {
    try {
      if (complaints::current_)
        complaints::current_->records_.push_back({code, description ? description : ""});
    } catch (...) {  // It is still logged.
    }
    complaints::report(TENSORACLE_LOG_ERROR, description);
    return false;
  }
  int32_t getNbErrors() const noexcept override {
    return complaints::current_ ? static_cast<int32_t>(complaints::current_->records_.size()) : 0;
  }
  nvinfer1::ErrorCode getErrorCode(int32_t index) const noexcept override {
    const complaints::record* found = record_at(index);
    return found ? found->code : nvinfer1::ErrorCode::kUNSPECIFIED_ERROR;
  }
  ErrorDesc getErrorDesc(int32_t index) const noexcept override {
    const complaints::record* found = record_at(index);
    return found ? found->description.c_str() : "";
  }
  bool hasOverflowed() const noexcept override { return false; }
  void clear() noexcept override {
    if (complaints::current_) complaints::current_->records_.clear();
  }
  RefCount incRefCount() noexcept override { return 1; }
  RefCount decRefCount() noexcept override { return 1; }

 private:
  const complaints::record* record_at(int32_t index) const noexcept {
    if (index < 0 || index >= getNbErrors()) return nullptr;
    return &*std::next(complaints::current_->records_.begin(), index);
  }
};

}  // namespace tensoracle::detail
