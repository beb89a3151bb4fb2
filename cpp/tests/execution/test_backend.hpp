// A stand-in for TensorRT, on the test driver. Its engine computes y = 2x + 1 on rows of four floats, by way
// of its activation memory.
#pragma once

#include <atomic>
#include <functional>
#include <set>

#include "abi/json.hpp"
#include "check.hpp"
#include "tensoracle/c/engine.h"
#include "tensoracle/tensor.hpp"

namespace tensoracle::test {

inline constexpr int64_t kWidth = 4, kMaxRows = 64;

using Floats = std::vector<float>;
using Execution = detail::owned<tensoracle_execution, tensoracle_execution_destroy>;

Floats rows_of(int64_t rows, float first);
Floats answer_to(const Floats& x);
// By which y is held to a source's answer.
inline constexpr const char* kRule =
    R"({"source": "the source", "advice": "another form", "outputs": {"y": {"limit": 0.01, "scale": 1}}})";

// How the engine differs from the plainest one.
struct Traits {
  bool compiles_kernels = false;  // as TensorRT-RTX does: one for each strategy and shape
  int idle_kernels = 0;
  bool counts = false;            // each enqueue adds the number of those that ran before it
  bool copies_from_host = false;  // its enqueue has a copy from host memory
  bool waits = false;             // its enqueue waits for the stream, as control flow does
  bool wrong_in_graphs = false;
  bool unused_input = false;  // "extra", which no kernel is given
  bool shape_tensor = false;  // "extra", the rows of y
  bool in_place = false;      // y aliases x
  bool plugin = false;
  bool sample = false;  // its entry has one
  bool data_dependent = false;
  std::vector<int64_t> buckets = {};  // rows: a profile for each, after the range
  bool halves = false;                // y has half as many rows
  std::string checkpoint = {};        // with it, the entry has a structural key, and this in its own
  int layers = 1;
  bool mixes_rows = false;            // the first row of y is the answer to the last of x
  bool reference = false;             // its entry has the source's answer for three rows
  bool live_weights = false;          // its key says that it reads weights from a module
  bool weights_bound = true;          // and the backend has been given them
  bool independent_rows = false;      // and says that each row is computed alone
  int64_t wrong_rows = -1;            // with so many, its last row is wrong
  bool wrong_if_replayed = false;     // but only in a CUDA graph
  bool wrong_if_specialized = false;  // but only with the kernels that are compiled for that shape
};

class TestEngine {
 public:
  // With no `cache` it has a folder of its own.
  explicit TestEngine(Traits given = {}, const std::string& cache = "");
  ~TestEngine() { close(); }

  // The constructor does not, so that a test can set `hook` first.
  TestEngine& load();
  void close() { engine.reset(); }
  Execution execute(const std::function<void(tensoracle_execution_options&)>& change = {});

  const Traits traits;
  // Called at the start of each callback, with its name. True fails the callback.
  std::function<bool(const std::string&)> hook;
  std::atomic<int> contexts{0}, runs{0}, exports{0}, overlaps{0}, releases{0};
  std::set<std::string> kernels;
  std::vector<tensoracle_strategy> strategies;
  std::atomic<const float*> last_x{nullptr};  // where the last enqueue read x
  std::atomic<int64_t> last_rows{0};          // and its rows
  detail::owned<tensoracle_engine, tensoracle_engine_destroy> engine;

 private:
  struct Context;
  template <class Body>
  static int callback(void* user, const char* name, Body&& body);
  core::Json tensors() const;
  core::Json profiles() const;
  int issue(Context& context, void* const* addresses, void* stream, bool capturing);
  tensoracle_backend table();

  TemporaryFolder folder_;
  detail::owned<tensoracle_entry, tensoracle_entry_destroy> entry_;
  std::atomic<int> inside_{0};
};

// Memory on the test GPU, `shift` bytes past an aligned address.
class OnGpu {
 public:
  explicit OnGpu(const Floats& initial, size_t shift = 0);
  ~OnGpu();
  OnGpu(const OnGpu&) = delete;
  OnGpu& operator=(const OnGpu&) = delete;

  tensoracle_binding binding(const char* name = "") const;
  // As it is once `stream` has finished, and no other.
  Floats read(void* stream) const;

  float* data;

 private:
  size_t count_, shift_;
};

tensoracle_binding host_binding(const Floats& values);
void launch(const Execution& execution, std::vector<tensoracle_binding> bindings, void* stream);
// Host memory in and out.
Floats run(const Execution& execution, const Floats& x);
int64_t statistic(const Execution& execution, const char* name);

// The message of the C ABI's error that `body` throws, or "".
std::string refusal_of(const std::function<void()>& body);

}  // namespace tensoracle::test

#define CHECK_REFUSED(expression, fragment) \
  CHECK(tensoracle::test::refusal_of([&] { (void)(expression); }).find(fragment) != std::string::npos)
