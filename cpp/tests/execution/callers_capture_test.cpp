// A launch on a stream that the caller is capturing.
#include "cuda/resources.hpp"
#include "execution/test_backend.hpp"
#include "tensoracle/gpu.hpp"

namespace {

using namespace tensoracle;
using namespace tensoracle::test;

template <class Body>
core::cuda::GraphExec captured_on(CUstream stream, Body&& body) {
  CHECK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL) == CUDA_SUCCESS);
  body();
  CUgraph raw = nullptr;
  CHECK(cuStreamEndCapture(stream, &raw) == CUDA_SUCCESS);
  const core::cuda::Graph graph(raw);
  CUgraphExec executable = nullptr;
  CHECK(cuGraphInstantiateWithFlags(&executable, raw, 0) == CUDA_SUCCESS);
  return core::cuda::GraphExec(executable);
}

TEST(a_warm_shape_joins_the_callers_graph_and_keeps_its_context) {
  TestEngine engine;
  const Execution execution = engine.execute();
  const device_scope scope(0);
  const core::cuda::Stream stream = core::cuda::make_stream();
  const OnGpu x(rows_of(3, 0)), y(rows_of(3, 0));
  run(execution, rows_of(3, 0));
  const auto graph =
      captured_on(stream.get(), [&] { launch(execution, {x.binding(), y.binding()}, stream.get()); });
  // Enough calls of other shapes to evict every context that may give way.
  for (int call = 0; call < 1200; ++call) run(execution, rows_of(4 + call / 100, 0));
  const Floats later = rows_of(3, 7);
  std::copy(later.begin(), later.end(), x.data);
  CHECK(cuGraphLaunch(graph.get(), stream.get()) == CUDA_SUCCESS);
  CHECK(y.read(stream.get()) == answer_to(later));
  // It is still warm.
  captured_on(stream.get(), [&] { launch(execution, {x.binding(), y.binding()}, stream.get()); });
}

TEST(what_would_spoil_the_callers_capture_is_refused) {
  TestEngine engine;
  const Execution execution = engine.execute();
  const device_scope scope(0);
  const core::cuda::Stream stream = core::cuda::make_stream();
  const Floats on_host = rows_of(2, 0);
  const OnGpu x(on_host), y(on_host), longer(rows_of(5, 0));
  run(execution, on_host);
  captured_on(stream.get(), [&] {
    CHECK_REFUSED(launch(execution, {longer.binding(), y.binding()}, stream.get()), "not warmed up");
    CHECK_REFUSED(launch(execution, {host_binding(on_host), y.binding()}, stream.get()), "the host");
    CHECK_REFUSED(launch(execution, {x.binding(), host_binding(on_host)}, stream.get()), "the host");
  });
}

}  // namespace
