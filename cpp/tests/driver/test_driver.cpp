#include "test_driver.h"

#include <cuda.h>
#include <pthread.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace {

using Work = std::function<void()>;

struct Affine {
  const float* x;
  float* y;
  uint64_t count;
  float scale, shift;
  // Any kernel of a library is scale(float* y, float factor, int n), which works in place.
  bool from_library = false;

  void operator()() const {
    for (uint64_t index = 0; index < count; ++index) y[index] = (from_library ? y : x)[index] * scale + shift;
  }
  std::vector<void*> pointers() {
    return from_library ? std::vector<void*>{&y, &scale, &count}
                        : std::vector<void*>{&x, &y, &count, &scale, &shift};
  }
  // Of each parameter, and of their end.
  std::vector<size_t> offsets() const {
    return from_library ? std::vector<size_t>{0, 8, 12, 16} : std::vector<size_t>{0, 8, 16, 24, 28, 32};
  }
  void set(void** arguments) {
    const std::vector<size_t> places = offsets();
    for (size_t index = 0; index + 1 < places.size(); ++index)
      std::memcpy(pointers()[index], arguments[index], places[index + 1] - places[index]);
  }
};

struct Queue {
  void run_until(uint64_t position) {
    while (done < position) {
      const Work next = std::move(waiting.front());
      waiting.pop_front();
      ++done;
      next();
    }
  }
  uint64_t end() const { return done + waiting.size(); }

  std::deque<Work> waiting;
  uint64_t done = 0;
};

struct Block {
  size_t size;
  bool on_device;
};

}  // namespace

struct CUgraphNode_st {
  size_t index;
  Affine kernel;
  std::vector<void*> pointers;
  CUDA_MEMCPY3D copy;
  bool is_copy;
};
struct CUgraph_st {
  std::deque<CUgraphNode_st> nodes;
};
struct CUgraphExec_st {
  std::vector<Affine> kernels;
};
struct CUstream_st {
  unsigned long long id = 0;
  std::shared_ptr<Queue> queue = std::make_shared<Queue>();
  std::unique_ptr<CUgraph_st> capture;
  bool spoilt = false;
};
struct CUlib_st {};
struct CUevent_st {
  Work wait = [] {};
};

namespace {

struct Device {
  Device() {
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  }

  void finish() {
    for (const auto& queue : queues) queue->run_until(queue->end());
    queues.assign(1, legacy.queue);
    for (const auto& [id, stream] : streams) queues.push_back(stream->queue);
  }
  const Block* block_at(CUdeviceptr address) const {
    const auto after = blocks.upper_bound(address);
    if (after == blocks.begin()) return nullptr;
    return address < std::prev(after)->first + std::prev(after)->second.size ? &std::prev(after)->second
                                                                             : nullptr;
  }

  static inline std::mutex mutex;
  CUstream_st legacy;
  std::map<unsigned long long, CUstream> streams;
  std::vector<std::shared_ptr<Queue>> queues{legacy.queue};
  std::map<CUdeviceptr, Block> blocks;
  unsigned long long streams_made = 0;
  int live = 0, misuses = 0, until_failure = -1;
  std::string spared;
  const char* failed = "";
};

// Never destroyed, since threads may call the driver while the process ends.
Device& gpu = *new Device;
thread_local int context_depth = 0;

CUstream_st& stream_of(CUstream stream) {
  return stream && stream != CU_STREAM_LEGACY ? *stream : gpu.legacy;
}
void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

enum Kind { needs_context, anywhere, frees };

template <class Body>
CUresult call(const char* name, Kind kind, Body&& body) {
  const std::lock_guard lock(Device::mutex);
  if (kind != anywhere && context_depth == 0) {
    ++gpu.misuses;
    return CUDA_ERROR_INVALID_CONTEXT;
  }
  const bool counted = gpu.spared.empty() || std::string(name).rfind(gpu.spared, 0) != 0;
  const bool fails = counted && gpu.until_failure >= 0 && gpu.until_failure-- == 0;
  if (fails) gpu.failed = name;
  if (fails && kind != frees) return CUDA_ERROR_UNKNOWN;
  CUresult result = CUDA_SUCCESS;
  if constexpr (std::is_void_v<decltype(body())>) {
    body();
  } else {
    result = body();
  }
  return fails ? CUDA_ERROR_UNKNOWN : result;
}

CUresult allocate(void** block, size_t size, bool on_device) {
  if (posix_memalign(block, 512, size) != 0) return CUDA_ERROR_OUT_OF_MEMORY;
  std::memset(*block, 0x7b, size);
  gpu.blocks[reinterpret_cast<CUdeviceptr>(*block)] = {size, on_device};
  ++gpu.live;
  return CUDA_SUCCESS;
}

void release(void* block) {
  gpu.finish();
  gpu.blocks.erase(reinterpret_cast<CUdeviceptr>(block));
  std::free(block);
  --gpu.live;
}

// What a stream does when it is asked for something that a capture forbids.
CUresult spoil(CUstream_st& stream) {
  stream.spoilt = true;
  return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult issue(CUstream stream, Work work) {
  if (stream_of(stream).capture) return spoil(stream_of(stream));
  stream_of(stream).queue->waiting.push_back(std::move(work));
  return CUDA_SUCCESS;
}

CUgraphNode_st& add_node(CUgraph_st& graph) {
  CUgraphNode_st& node = graph.nodes.emplace_back();
  node.index = graph.nodes.size() - 1;
  return node;
}

CUresult launch_kernel(CUstream stream, const Affine& kernel) {
  CUstream_st& own = stream_of(stream);
  if (!own.capture) return issue(&own, kernel);
  if (own.spoilt) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  CUgraphNode_st& node = add_node(*own.capture);
  node.kernel = kernel;
  node.pointers = node.kernel.pointers();
  return CUDA_SUCCESS;
}

CUfunction function_of(bool from_library) {
  return reinterpret_cast<CUfunction>(from_library ? static_cast<void*>(&gpu.blocks) : &gpu);
}

template <class Handle>
void make(Handle** handle) {
  *handle = new Handle;
  ++gpu.live;
}

template <class Handle>
void destroy(Handle* handle) {
  delete handle;
  --gpu.live;
}

template <class Value>
CUresult answer(Value* place, Value value) {
  *place = value;
  return CUDA_SUCCESS;
}

}  // namespace

// clang-format off
#define CALL(kind, ...) { return call(__func__, kind, [&] { __VA_ARGS__; }); }

static std::map<int, int> attributes{{CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 6}};

void test_driver_fail_after(int calls, const char* spared) {
  const std::lock_guard lock(Device::mutex);
  gpu.until_failure = calls;
  gpu.spared = spared ? spared : "";
  gpu.failed = "";
}
const char* test_driver_failed() { const std::lock_guard lock(Device::mutex); return gpu.failed; }
void test_driver_set_attribute(int attribute, int value) { const std::lock_guard lock(Device::mutex); attributes[attribute] = value; }
int test_driver_live() { const std::lock_guard lock(Device::mutex); return gpu.live; }
int test_driver_misuses() { const std::lock_guard lock(Device::mutex); return gpu.misuses; }

int test_driver_affine(void* stream, const float* x, float* y, uint64_t count, float scale, float shift) CALL(needs_context,
  return launch_kernel(static_cast<CUstream>(stream), {x, y, count, scale, shift}))

CUresult cuLibraryLoadData(CUlibrary* library, const void*, CUjit_option*, void**, unsigned, CUlibraryOption*, void**, unsigned) CALL(anywhere, make(library))
CUresult cuLibraryUnload(CUlibrary library) CALL(frees, destroy(library))
CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char*) CALL(anywhere, *kernel = reinterpret_cast<CUkernel>(library))
CUresult cuKernelGetFunction(CUfunction* function, CUkernel) CALL(needs_context, *function = function_of(true))
CUresult cuKernelGetAttribute(int* value, CUfunction_attribute attribute, CUkernel, CUdevice) CALL(anywhere,
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0)
CUresult cuKernelSetAttribute(CUfunction_attribute, int, CUkernel, CUdevice) CALL(anywhere, return CUDA_SUCCESS)
// Each thread takes four elements, so a grid that is too small leaves some out.
CUresult cuLaunchKernel(CUfunction, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned, unsigned, CUstream stream, void** arguments, void**) CALL(needs_context,
  Affine kernel{nullptr, nullptr, 0, 0, 0, true};
  kernel.set(arguments);
  kernel.count = std::min<uint64_t>(kernel.count, 4ull * blocks * threads);
  return launch_kernel(stream, kernel))
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) CALL(needs_context,
  const CUresult result = launch_kernel(stream, {static_cast<float*>(pointer(from)), static_cast<float*>(pointer(to)), size / sizeof(float), 1, 0});
  if (result != CUDA_SUCCESS || !stream_of(stream).capture) return result;
  CUgraphNode_st& node = stream_of(stream).capture->nodes.back();
  node.is_copy = true;
  node.copy.srcMemoryType = node.copy.dstMemoryType = CU_MEMORYTYPE_DEVICE;
  node.copy.srcDevice = from;
  node.copy.dstDevice = to;
  return result)

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuGetErrorName(CUresult, const char** name) { return answer(name, "CUDA_ERROR_IN_A_TEST"); }
CUresult cuGetErrorString(CUresult, const char** meaning) { return answer(meaning, "the test driver refused"); }
CUresult cuDriverGetVersion(int* version) CALL(anywhere, *version = 13000)
CUresult cuDeviceGetCount(int* count) CALL(anywhere, *count = 1)
CUresult cuDeviceGetName(char* name, int size, CUdevice) CALL(anywhere, std::strncpy(name, "Test GPU", static_cast<size_t>(size)))
CUresult cuDeviceTotalMem(size_t* size, CUdevice) CALL(anywhere, *size = size_t{8} << 30)
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) CALL(anywhere,
  *value = attributes.emplace(attribute, 8).first->second)

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) CALL(anywhere, *context = reinterpret_cast<CUcontext>(&gpu))
CUresult cuCtxGetCurrent(CUcontext* context) CALL(anywhere, *context = context_depth ? reinterpret_cast<CUcontext>(&gpu) : nullptr)
CUresult cuCtxGetDevice(CUdevice* device) { return context_depth ? answer(device, 0) : CUDA_ERROR_INVALID_CONTEXT; }
CUresult cuCtxPushCurrent(CUcontext) CALL(anywhere, ++context_depth)
CUresult cuCtxPopCurrent(CUcontext*) CALL(frees, --context_depth)
CUresult cuCtxSynchronize() CALL(needs_context,
  CUresult result = CUDA_SUCCESS;
  for (const auto& [id, stream] : gpu.streams) if (stream->capture) result = spoil(*stream);
  gpu.finish();
  return result)

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) CALL(needs_context,
  void* block = nullptr;
  const CUresult result = allocate(&block, size, true);
  *address = reinterpret_cast<CUdeviceptr>(block);
  return result)
CUresult cuMemHostAlloc(void** block, size_t size, unsigned) CALL(needs_context, return allocate(block, size, false))
CUresult cuMemFree(CUdeviceptr address) CALL(frees, release(pointer(address)))
CUresult cuMemFreeHost(void* block) CALL(frees, release(block))
CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t size, CUstream stream) CALL(needs_context,
  return issue(stream, [=] { std::memset(pointer(address), value, size); }))
CUresult cuMemsetD16Async(CUdeviceptr address, unsigned short value, size_t count, CUstream stream) CALL(needs_context,
  return issue(stream, [=] { std::fill_n(static_cast<uint16_t*>(pointer(address)), count, value); }))
CUresult cuMemsetD32Async(CUdeviceptr address, unsigned value, size_t count, CUstream stream) CALL(needs_context,
  return issue(stream, [=] { std::fill_n(static_cast<uint32_t*>(pointer(address)), count, value); }))
CUresult cuMemsetD2D32Async(CUdeviceptr address, size_t pitch, unsigned value, size_t width, size_t height, CUstream stream) CALL(needs_context,
  return issue(stream, [=] {
    for (size_t row = 0; row < height; ++row) std::fill_n(static_cast<uint32_t*>(pointer(address + row * pitch)), width, value);
  }))
CUresult cuMemcpy3DAsync(const CUDA_MEMCPY3D* given, CUstream stream) CALL(needs_context,
  return issue(stream, [copy = *given] {
    for (size_t slice = 0; slice < copy.Depth; ++slice) for (size_t row = 0; row < copy.Height; ++row)
      std::memcpy(pointer(copy.dstDevice + (slice * copy.dstHeight + row) * copy.dstPitch),
                  pointer(copy.srcDevice + (slice * copy.srcHeight + row) * copy.srcPitch), copy.WidthInBytes);
  }))

// As in CUDA, pageable memory is read before the call returns, and written before it returns.
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) CALL(needs_context,
  CUstream_st& own = stream_of(stream);
  const Block *source = gpu.block_at(from), *destination = gpu.block_at(to);
  if (own.capture) {
    CUgraphNode_st& node = add_node(*own.capture);
    node.is_copy = true;
    node.copy.srcMemoryType = source && source->on_device ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
    node.copy.dstMemoryType = destination && destination->on_device ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
    return CUDA_SUCCESS;
  }
  const std::string early = source ? "" : std::string(static_cast<const char*>(pointer(from)), size);
  issue(stream, [=] { std::memcpy(pointer(to), source ? pointer(from) : early.data(), size); });
  if (!destination) own.queue->run_until(own.queue->end());
  return CUDA_SUCCESS)

CUresult cuStreamCreate(CUstream* stream, unsigned) CALL(needs_context,
  make(stream);
  gpu.streams[(*stream)->id = ++gpu.streams_made] = *stream;
  gpu.queues.push_back((*stream)->queue))
CUresult cuStreamDestroy(CUstream stream) CALL(frees, gpu.streams.erase(stream->id); destroy(stream))
CUresult cuStreamGetId(CUstream stream, unsigned long long* id) CALL(needs_context, *id = stream_of(stream).id)
CUresult cuLaunchHostFunc(CUstream, CUhostFn function, void* data) CALL(needs_context, function(data))
CUresult cuStreamSynchronize(CUstream stream) CALL(needs_context,
  CUstream_st& own = stream_of(stream);
  if (own.capture) return spoil(own);
  own.queue->run_until(own.queue->end());
  return CUDA_SUCCESS)
// Each question lets one piece of work run.
CUresult cuStreamQuery(CUstream stream) CALL(needs_context,
  Queue& queue = *stream_of(stream).queue;
  if (queue.waiting.empty()) return CUDA_SUCCESS;
  queue.run_until(queue.done + 1);
  return CUDA_ERROR_NOT_READY)
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) CALL(needs_context, return issue(stream, event->wait))

CUresult cuEventCreate(CUevent* event, unsigned) CALL(needs_context, make(event))
CUresult cuEventDestroy(CUevent event) CALL(frees, destroy(event))
CUresult cuEventSynchronize(CUevent event) CALL(needs_context, event->wait())
CUresult cuEventRecord(CUevent event, CUstream stream) CALL(needs_context,
  CUstream_st& own = stream_of(stream);
  if (own.capture) return spoil(own);
  // A queue that is gone has run to its end.
  event->wait = [weak = std::weak_ptr(own.queue), end = own.queue->end()] { if (const auto queue = weak.lock()) queue->run_until(end); };
  return CUDA_SUCCESS)

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) CALL(needs_context,
  *status = stream_of(stream).capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE)
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) CALL(needs_context,
  if (stream->capture) return CUDA_ERROR_ILLEGAL_STATE;
  for (const auto& [id, other] : gpu.streams) gpu.misuses += other->capture != nullptr;
  stream->capture = std::make_unique<CUgraph_st>();
  stream->spoilt = false;
  return CUDA_SUCCESS)
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) CALL(frees,
  std::unique_ptr<CUgraph_st> captured = std::move(stream->capture);
  if (stream->spoilt) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  ++gpu.live;
  return answer(graph, captured.release()))

CUresult cuGraphDestroy(CUgraph graph) CALL(frees, destroy(graph))
CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) CALL(needs_context,
  *count = graph->nodes.size();
  for (size_t index = 0; nodes && index < *count; ++index) nodes[index] = &graph->nodes[index])
CUresult cuGraphNodeGetType(CUgraphNode node, CUgraphNodeType* type) CALL(needs_context,
  *type = node->is_copy ? CU_GRAPH_NODE_TYPE_MEMCPY : CU_GRAPH_NODE_TYPE_KERNEL)
CUresult cuGraphMemcpyNodeGetParams(CUgraphNode node, CUDA_MEMCPY3D* copy) CALL(needs_context, *copy = node->copy)
CUresult cuGraphKernelNodeGetParams(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS* launch) CALL(needs_context,
  *launch = {};
  launch->func = function_of(node->kernel.from_library);
  launch->kernelParams = node->pointers.data())
CUresult cuFuncGetParamInfo(CUfunction function, size_t index, size_t* offset, size_t* size) CALL(needs_context,
  const std::vector<size_t> places = Affine{nullptr, nullptr, 0, 0, 0, function == function_of(true)}.offsets();
  if (index + 1 >= places.size()) return CUDA_ERROR_INVALID_VALUE;
  *offset = places[index];
  return answer(size, places[index + 1] - places[index]))

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) CALL(needs_context,
  make(executable);
  for (const CUgraphNode_st& node : graph->nodes) (*executable)->kernels.push_back(node.kernel))
CUresult cuGraphExecDestroy(CUgraphExec executable) CALL(frees, destroy(executable))
CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* launch) CALL(needs_context,
  executable->kernels[node->index].set(launch->kernelParams))
CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) CALL(needs_context,
  return issue(stream, [kernels = executable->kernels] { for (const Affine& kernel : kernels) kernel(); }))
// clang-format on
