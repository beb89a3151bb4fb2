// `startup WAY MODE FOLDER`: one process's way to BERT-base's first result. See bench_cpp_startup.py.
#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <fstream>
#include <numeric>
#include <tensoracle/builder.hpp>

namespace {

using namespace nvinfer1;
using result = std::vector<float>;

constexpr int64_t kLength = 128;
std::string folder;
std::vector<int32_t> ids(kLength), mask(kLength, 1);

template <class T>
T need(T value, const char* what) {
  if (!value) throw std::runtime_error(std::string(what) + " failed");
  return value;
}

// The driver is opened at run time, so that this builds where there is none.
void* driver_function(const char* name) {
  static void* const driver = need(dlopen("libcuda.so.1", RTLD_NOW), "opening the CUDA driver");
  return need(dlsym(driver, name), name);
}
#define DRIVER(name, ...) \
  need(reinterpret_cast<decltype(&name)>(driver_function(#name))(__VA_ARGS__) == CUDA_SUCCESS, #name)

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void start_cuda() {
  CUcontext context;
  DRIVER(cuInit, 0);
  DRIVER(cuDevicePrimaryCtxRetain, &context, 0);
  DRIVER(cuCtxSetCurrent, context);
}

// Copies the inputs in, calls enqueue(ids, mask, output, stream), and copies the output back.
template <class Enqueue>
result with_own_buffers(const int64_t* shape, int rank, Enqueue&& enqueue) {
  result values(std::accumulate(shape, shape + rank, size_t{1}, std::multiplies()));
  CUstream stream;
  DRIVER(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  CUdeviceptr buffers[3];
  for (const int index : {0, 1}) {
    DRIVER(cuMemAlloc_v2, &buffers[index], kLength * 4);
    DRIVER(cuMemcpyHtoDAsync_v2, buffers[index], (index ? mask : ids).data(), kLength * 4, stream);
  }
  DRIVER(cuMemAlloc_v2, &buffers[2], values.size() * 4);
  const auto address = [&](int index) { return reinterpret_cast<void*>(buffers[index]); };
  enqueue(address(0), address(1), address(2), stream);
  DRIVER(cuMemcpyDtoHAsync_v2, values.data(), buffers[2], values.size() * 4, stream);
  DRIVER(cuStreamSynchronize, stream);
  return values;
}

std::string_view map_file(const std::string& path) {
  const size_t size = std::filesystem::file_size(path);
  return {static_cast<char*>(mmap(nullptr, size, PROT_READ, MAP_PRIVATE, open(path.c_str(), O_RDONLY), 0)),
          size};
}

// TensorRT alone: map, deserialise, saved kernels, no checks. "prepare" saves those kernels.
result plain([[maybe_unused]] bool prepare) {
  struct : ILogger {
    void log(Severity severity, const char* text) noexcept override {
      if (severity <= Severity::kERROR) std::fprintf(stderr, "%s\n", text);
    }
  } static logger;
  const std::string_view plan = map_file(folder + "/bert.plan");
  ICudaEngine* engine =
      need(createInferRuntime(logger)->deserializeCudaEngine(plan.data(), plan.size()), "loading");
  IRuntimeConfig* config = engine->createRuntimeConfig();
#ifdef TRT_MAJOR_RTX
  IRuntimeCache* kernels = config->createRuntimeCache();
  if (!prepare) {
    const std::string_view saved = map_file(folder + "/bert.kernels");
    need(kernels->deserialize(saved.data(), saved.size()), "reading the kernels");
  }
  config->setRuntimeCache(*kernels);
  // Compiling nothing for the shape is the quickest way to a first result.
  config->setDynamicShapesKernelSpecializationStrategy(DynamicShapesKernelSpecializationStrategy::kNONE);
#endif
  IExecutionContext* context = need(engine->createExecutionContext(config), "creating a context");
  for (const char* name : {"ids", "mask"}) context->setInputShape(name, Dims2{1, kLength});
  const char* output = engine->getIOTensorName(2);
  const Dims shape = context->getTensorShape(output);
  result values = with_own_buffers(shape.d, shape.nbDims, [&](void* a, void* b, void* y, CUstream stream) {
    context->setTensorAddress("ids", a);
    context->setTensorAddress("mask", b);
    context->setTensorAddress(output, y);
    need(context->enqueueV3(stream), "enqueueV3");
  });
#ifdef TRT_MAJOR_RTX
  if (prepare) {
    const IHostMemory* content = kernels->serialize();
    std::ofstream(folder + "/bert.kernels").write(static_cast<char*>(content->data()), content->size());
  }
#endif
  return values;
}

// It outlives the measurement, as the floor's context does.
std::optional<tensoracle::execution> execution;

result ours(bool raw) {
  tensoracle::builder_options options;
  options.name = "bert-base";
  options.graph_version = "1";
  options.weights = {folder + "/bert.safetensors"};
  options.inputs["ids"] = options.inputs["mask"] = {{1, kLength}, {1, kLength}, {32, kLength}};
  options.no_build = true;
  const tensoracle::engine engine = open_engine(options, [](auto&, auto&) {});
  const std::string output = engine.outputs().begin()->first;
  if (!raw) {
    execution = engine.create_execution();
    const auto outputs = execution->run({{"ids", tensoracle::on_host(ids.data(), {1, kLength})},
                                         {"mask", tensoracle::on_host(mask.data(), {1, kLength})}});
    return outputs.at(output).values<float>();
  }
  execution = engine.create_execution({tensoracle::specialization::never});
  execution->set_input_shapes({{"ids", {1, kLength}}, {"mask", {1, kLength}}});
  const tensoracle::dims shape = execution->get_tensor_shape(output);
  const tensoracle::device_scope scope(engine.device());
  return with_own_buffers(shape.data(), int(shape.size()), [&](void* a, void* b, void* y, CUstream stream) {
    execution->enqueue({{"ids", a}, {"mask", b}, {output, y}}, stream);
  });
}

}  // namespace

int main(int, char** arguments) try {
  const std::string way = arguments[1], mode = arguments[2];
  folder = arguments[3];
  std::iota(ids.begin(), ids.end(), 1000);
  const bool floor = way == "floor" || way == "prepare";
  if (floor || mode != "process") start_cuda();
  const double start = now();
  result values = floor ? plain(way == "prepare") : ours(way == "enqueue");
  const double end = now();
  values.resize(256);
  using tensoracle::detail::json;
  std::puts(json(json::object{{"start", start}, {"end", end}, {"result", values}}).c_str());
  execution.reset();
  // The floor destroys nothing, so TensorRT's own statics must not be destroyed under it.
  std::fflush(stdout);
  _exit(0);
} catch (const std::exception& failure) {
  std::fprintf(stderr, "%s\n", failure.what());
  return 1;
}
