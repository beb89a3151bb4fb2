#include "execution/test_backend.hpp"

#include <cuda.h>

#include <sstream>
#include <thread>

#include "driver/test_driver.h"
#include "tensoracle/gpu.hpp"

namespace tensoracle::test {
namespace {

using core::Json;

constexpr int64_t kActivationBytes = kMaxRows * kWidth * sizeof(float);

Json range_of(const dims& min, const dims& opt, const dims& max) {
  return {{"min", min}, {"opt", opt}, {"max", max}};
}
Json rows_range() { return range_of({0, kWidth}, {2, kWidth}, {kMaxRows, kWidth}); }

std::set<std::string> read_kernels(const void* data, size_t size) {
  std::istringstream lines(std::string(static_cast<const char*>(data), size));
  std::set<std::string> kernels;
  for (std::string line; std::getline(lines, line);) kernels.insert(line);
  return kernels;
}

void deliver_kernels(const std::set<std::string>& kernels, tensoracle_deliver deliver, void* sink) {
  std::string lines;
  for (const std::string& kernel : kernels) lines += kernel + '\n';
  deliver(sink, lines.data(), lines.size());
}

// It keeps every fifth element of y, as an entry thins a large output.
int add_reference(tensoracle_request* request, const Traits& traits) {
  const Floats x = rows_of(3, 1), y = answer_to(x);
  tensoracle_binding sample[] = {host_binding(x), host_binding(y)};
  sample[0].name = "x";
  sample[1].name = "y";
  Json rule = Json::parse(kRule);
  rule["kept"] = 3;
  const char* const notes = traits.independent_rows ? R"({"rows": {"batch": {"x": 0, "y": 0}}})" : "{}";
  return tensoracle_request_add_reference(request, sample, 2, core::dump_json(rule).c_str(), nullptr) ||
         tensoracle_request_add_notes(request, notes, nullptr);
}

}  // namespace

Floats rows_of(int64_t rows, float first) {
  Floats values(static_cast<size_t>(rows * kWidth));
  for (float& value : values) value = first++;
  return values;
}

Floats answer_to(const Floats& x) {
  Floats y;
  for (const float value : x) y.push_back(2 * value + 1);
  return y;
}

struct TestEngine::Context {
  tensoracle_strategy strategy;
  float* activations = nullptr;
  int profile = 0;
  int64_t rows = -1;
  bool has_run = false;
};

Json TestEngine::tensors() const {
  const auto tensor = [](const char* name, bool input) {
    return Json{{"name", name}, {"input", input}, {"dtype", "float32"}, {"shape", {-1, kWidth}}};
  };
  Json all = Json::array({tensor("x", true), tensor("y", false)});
  if (traits.in_place) all[1]["aliases"] = "x";
  Json extra = tensor("extra", true);
  extra["shape"] = {1, kWidth};
  if (traits.shape_tensor)
    extra.update({{"dtype", "int32"}, {"shape", {1}}, {"shape_tensor", true}, {"host", true}});
  if (traits.shape_tensor || traits.unused_input) all.push_back(extra);
  return all;
}

Json TestEngine::profiles() const {
  Json all = Json::array({{{"x", rows_range()}}});
  for (const int64_t size : traits.buckets)
    all.push_back({{"x", range_of({size, kWidth}, {size, kWidth}, {size, kWidth})}});
  return all;
}

TestEngine::TestEngine(Traits given, const std::string& cache) : traits(given) {
  Json ranges = profiles();
  if (traits.shape_tensor) ranges[0]["extra"] = range_of({-1}, {1}, {8});
  const Json declaration = {
      {"name", "test" + traits.checkpoint},
      {"graph_version", "1"},
      {"cache_dir", cache.empty() ? folder_.path : cache},
      {"profiles", ranges},
      {"model", traits.live_weights ? Json{{"live_weights", true}} : Json()},
      {"backend", {{"name", traits.plugin ? "tensorrt" : "tensorrt_rtx"}, {"version", "1.0.0.0"}}}};
  const detail::owned<tensoracle_request, tensoracle_request_destroy> request(
      detail::result_of<tensoracle_request*>(tensoracle_request_create,
                                             core::dump_json(declaration).c_str()));
  if (traits.sample) {
    const Floats x = rows_of(3, 1), y = answer_to(x);
    tensoracle_binding sample[] = {host_binding(x), host_binding(y)};
    sample[0].name = "x";
    sample[1].name = "y";
    detail::call(tensoracle_request_add_sample, request.get(), sample, 2, 0.0, 0.0);
  }
  const Json layer = {{"layer_type", traits.plugin ? "PLUGIN_V3" : "SCALE"}};
  Json record = {{"tensors", tensors()}, {"layers", Json(static_cast<size_t>(traits.layers), layer)}};
  if (!traits.checkpoint.empty())
    record.update({{"format", 2}, {"all_tensors", Json::array()}, {"network", Json::object()}});
  struct Job {
    std::string network;
    const Traits& traits;
  } job{core::dump_json(record), traits};
  tensoracle_request_callbacks callbacks{};
  callbacks.struct_size = sizeof callbacks;
  callbacks.user = &job;
  callbacks.build = [](void* user, tensoracle_request* self, const tensoracle_weights*, int32_t) -> int {
    const Job& own = *static_cast<Job*>(user);
    return tensoracle_request_set_network(self, own.network.c_str(), nullptr) ||
           (own.traits.reference && add_reference(self, own.traits)) ||
           tensoracle_request_set_plan(self, "plan", 4, nullptr);
  };
  entry_.reset(detail::result_of<tensoracle_entry*>(tensoracle_request_resolve, request.get(), &callbacks));
}

// Notes callbacks that overlap, which TensorRT-RTX does not survive.
template <class Body>
int TestEngine::callback(void* user, const char* name, Body&& body) {
  TestEngine& self = *static_cast<TestEngine*>(user);
  self.overlaps += self.inside_++ > 0;
  std::this_thread::yield();
  const int result = self.hook && self.hook(name) ? 1 : body(self);
  --self.inside_;
  return result;
}

int TestEngine::issue(Context& context, void* const* addresses, void* stream, bool capturing) {
  const auto* x = static_cast<const float*>(addresses[0]);
  auto* y = static_cast<float*>(addresses[tensors().size() - 1]);
  const bool aligned = reinterpret_cast<uintptr_t>(x) % 256 == 0 && reinterpret_cast<uintptr_t>(y) % 256 == 0;
  if (!x || !y || !aligned || context.rows < 0 || (traits.in_place && x != y)) return 1;
  last_x = x;
  last_rows = context.rows;
  if (capturing && !context.has_run) return 1;
  if (traits.compiles_kernels) kernels.insert(core::text(context.strategy, " ", context.rows));
  const auto count = static_cast<uint64_t>(context.rows * kWidth);
  float shift = traits.wrong_in_graphs && capturing ? 2 : 1;
  // A capture draws a number too, as it would a seed.
  if (traits.counts) shift += static_cast<float>(runs++);
  runs += !traits.counts && !capturing;
  int failed = 0;
  if (traits.copies_from_host) {
    failed |=
        cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(context.activations),
                      reinterpret_cast<CUdeviceptr>(&shift), sizeof shift, static_cast<CUstream>(stream));
  }
  failed |= test_driver_affine(stream, x, context.activations, count, 2, 0);
  if (traits.waits) failed |= cuStreamSynchronize(static_cast<CUstream>(stream));
  for (int idle = 0; idle < traits.idle_kernels; ++idle)
    failed |= test_driver_affine(stream, nullptr, nullptr, 0, 0, 0);
  failed |= test_driver_affine(stream, context.activations, y, count, 1, shift);
  if (traits.mixes_rows && count) failed |= test_driver_affine(stream, y + count - kWidth, y, kWidth, 1, 0);
  const bool specialized = context.strategy == TENSORACLE_STRATEGY_EAGER;
  if (context.rows == traits.wrong_rows && (specialized || !traits.wrong_if_specialized) &&
      (capturing || !traits.wrong_if_replayed))
    failed |= test_driver_affine(stream, y + count - kWidth, y + count - kWidth, kWidth, -1, 0);
  context.has_run = context.has_run || !failed;
  return !failed ? 0 : capturing ? TENSORACLE_NOT_CAPTURABLE : 1;
}

tensoracle_backend TestEngine::table() {
  tensoracle_backend backend{};
  backend.struct_size = sizeof backend;
  backend.user = this;
  backend.release = [](void* user) {
    TestEngine& self = *static_cast<TestEngine*>(user);
    self.releases += self.contexts == 0 ? 1 : 100;
  };
  backend.load = [](void* user, tensoracle_deliver deliver, void* sink) {
    return callback(user, "load", [&](TestEngine& self) {
      const std::string text = core::dump_json({{"tensors", self.tensors()},
                                                {"profiles", self.profiles()},
                                                {"live_weights_bound", self.traits.weights_bound},
                                                {"activation_bytes", kActivationBytes}});
      deliver(sink, text.data(), text.size());
      return 0;
    });
  };
  backend.create_context = [](void* user, tensoracle_strategy strategy, void** context) {
    return callback(user, "create", [&](TestEngine& self) {
      *context = new Context{strategy};
      ++self.contexts;
      if (!self.traits.compiles_kernels) return 0;
      self.kernels.insert("generic");
      self.strategies.push_back(strategy);
      return 0;
    });
  };
  backend.attach = [](void* user, void* context, int32_t profile, void* activations, void*) {
    return callback(user, "attach", [&](TestEngine&) {
      static_cast<Context*>(context)->profile = profile;
      static_cast<Context*>(context)->activations = static_cast<float*>(activations);
      return 0;
    });
  };
  backend.destroy_context = [](void* user, void* context) {
    callback(user, "destroy", [](TestEngine&) { return 0; });
    delete static_cast<Context*>(context);
    --static_cast<TestEngine*>(user)->contexts;
  };
  backend.set_shapes = [](void* user, void* context, tensoracle_binding* const* given) {
    return callback(user, "set_shapes", [&](TestEngine& self) {
      Context& own = *static_cast<Context*>(context);
      const int64_t wanted = self.traits.shape_tensor ? *static_cast<const int32_t*>(given[1]->data) : -1;
      own.rows = wanted < 0 ? given[0]->shape[0] : wanted;
      if (own.profile && own.rows != self.traits.buckets.at(static_cast<size_t>(own.profile - 1))) return 1;
      if (self.traits.halves) own.rows /= 2;
      own.has_run = false;
      given[self.tensors().size() - 1]->shape[0] = self.traits.data_dependent ? -1 : own.rows;
      return own.rows > given[0]->shape[0] ? 1 : 0;
    });
  };
  backend.enqueue = [](void* user, void* context, void* const* addresses, void* stream, int32_t capturing) {
    return callback(user, capturing ? "capture" : "enqueue", [&](TestEngine& self) {
      return self.issue(*static_cast<Context*>(context), addresses, stream, capturing != 0);
    });
  };
  if (!traits.compiles_kernels) return backend;
  backend.import_kernels = [](void* user, const void* data, size_t size, int32_t* accepted) {
    return callback(user, "import", [&](TestEngine& self) {
      self.kernels.merge(read_kernels(data, size));
      *accepted = 1;
      return 0;
    });
  };
  backend.export_kernels = [](void* user, tensoracle_deliver deliver, void* sink) {
    return callback(user, "export", [&](TestEngine& self) {
      ++self.exports;
      deliver_kernels(self.kernels, deliver, sink);
      return 0;
    });
  };
  backend.merge_kernels = [](void*, const void* one, size_t one_size, const void* other, size_t other_size,
                             tensoracle_deliver deliver, void* sink) {
    std::set<std::string> both = read_kernels(one, one_size);
    both.merge(read_kernels(other, other_size));
    deliver_kernels(both, deliver, sink);
    return 0;
  };
  return backend;
}

TestEngine& TestEngine::load() {
  const tensoracle_backend backend = table();
  engine.reset(
      detail::result_of<tensoracle_engine*>(tensoracle_engine_create, entry_.get(), 0, nullptr, &backend));
  return *this;
}

Execution TestEngine::execute(const std::function<void(tensoracle_execution_options&)>& change) {
  if (!engine) load();
  tensoracle_execution_options options{};
  options.struct_size = sizeof options;
  if (change) change(options);
  return Execution(
      detail::result_of<tensoracle_execution*>(tensoracle_execution_create, engine.get(), &options));
}

OnGpu::OnGpu(const Floats& initial, size_t shift) : count_(initial.size()), shift_(shift) {
  const device_scope scope(0);
  CUdeviceptr block = 0;
  CHECK(cuMemAlloc(&block, count_ * sizeof(float) + shift) == CUDA_SUCCESS);
  data = reinterpret_cast<float*>(block + shift);
  std::copy(initial.begin(), initial.end(), data);
}

OnGpu::~OnGpu() {
  const device_scope scope(0);
  cuMemFree(reinterpret_cast<CUdeviceptr>(data) - shift_);
}

tensoracle_binding OnGpu::binding(const char* name) const {
  tensoracle_binding made = host_binding(Floats(count_));
  made.name = name;
  made.data = data;
  made.on_host = 0;
  return made;
}

Floats OnGpu::read(void* stream) const {
  const device_scope scope(0);
  detail::call(tensoracle_gpu_synchronize, stream);
  return {data, data + count_};
}

tensoracle_binding host_binding(const Floats& values) {
  static const std::string unnamed;
  return detail::bind(unnamed,
                      on_host(values.data(), {static_cast<int64_t>(values.size()) / kWidth, kWidth}));
}

void launch(const Execution& execution, std::vector<tensoracle_binding> bindings, void* stream) {
  detail::call(tensoracle_execution_launch, execution.get(), bindings.data(), bindings.size(), stream);
}

Floats run(const Execution& execution, const Floats& x) {
  Floats y(x.size());
  launch(execution, {host_binding(x), host_binding(y)}, tensoracle_execution_stream(execution.get()));
  return y;
}

int64_t statistic(const Execution& execution, const char* name) {
  return document::from(tensoracle_execution_statistics, execution.get())
      .integer(std::string("/") + name, -1);
}

std::string refusal_of(const std::function<void()>& body) {
  try {
    body();
  } catch (const error& failure) {
    return failure.what();
  }
  return "";
}

}  // namespace tensoracle::test
