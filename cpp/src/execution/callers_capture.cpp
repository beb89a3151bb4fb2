// A call on a stream that the caller is recording into a CUDA graph of their own.
//
// Nothing may compile, allocate or wait during a capture, so the call takes a context that has just run its
// shapes. That context is then kept as it is, since the caller's graph points into it.
#include "execution/runner.hpp"

namespace tensoracle::core {
namespace {

[[noreturn]] void refuse_in_capture(const char* why) {
  throw Error(TENSORACLE_BAD_STATE, text("the stream is being captured into a CUDA graph, but ", why),
              "capturing");
}

}  // namespace

Runner::Call Runner::read_captured_call(const tensoracle_binding* bindings, CUstream stream) {
  if (!state_.empty()) refuse_in_capture("this execution has state, whose buffers take turns. Use enqueue.");
  for (size_t index = 0; index < signature_.input_count; ++index) {
    if (signature_.tensors[index].shape_tensor == !bindings[index].on_host)
      refuse_in_capture("an input would have to be copied to or from the host, which makes the call wait.");
  }
  const bool padded = read_extents(bindings, stream);
  const auto known = known_.find(extents_);
  const Context* context = nullptr;
  if (known != known_.end()) {
    const KnownShapes& shapes = known->second;
    context = (shapes.dedicated ? shapes.dedicated->context : general_[shapes.layout.profile]).get();
  }
  if (unfinished_ || !context || context->layout != known->second.id || !context->has_run() ||
      known->second.checked != context->strategy) {
    refuse_in_capture(
        "these shapes are not warmed up. Make the same call once on this thread, just before the capture.");
  }
  KnownShapes& shapes = known->second;
  return {shapes, padded ? padding_->cut(shapes.layout) : shapes.layout, true};
}

void Runner::launch_into_capture(const Call& call, const tensoracle_binding* bindings, CUstream stream) {
  KnownShapes& shapes = call.shapes;
  for (size_t index = signature_.input_count; index < signature_.tensors.size(); ++index) {
    if (bindings[index].on_host && signature_.tensors[index].is_length)
      refuse_in_capture(
          "the size of an output depends on the data, so the call must wait for it. Use enqueue.");
  }
  for (size_t index = signature_.input_count; index < signature_.tensors.size(); ++index) {
    if (bindings[index].on_host) refuse_in_capture("an output is on the host, which makes the call wait.");
  }
  if (!shapes.dedicated) shapes.dedicated = dedicate(general_[shapes.layout.profile]);
  shapes.in_callers_graph = true;
  place(shapes.layout, bindings, call.padded());
  if (call.padded()) staging_.pad(call.given, *padding_);
  staging_.copy_in(stream);
  if (!shapes.dedicated->context->enqueue_captured(staging_.addresses(), stream))
    refuse_in_capture("TensorRT cannot capture this engine.");
  staging_.copy_out(stream);
  ++enqueues_;
}

}  // namespace tensoracle::core
