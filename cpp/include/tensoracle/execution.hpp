// Running an engine: tensors in and out, or the caller's own buffers and stream.
#pragma once

#include "tensoracle/detail/context_source.hpp"

namespace tensoracle {

// One sequence of calls to an engine, from engine::create_execution. It is for one thread at a time: give
// each thread its own. It keeps the engine loaded. Wait for what enqueue has issued before destroying it.
class execution {
 public:
  execution(std::shared_ptr<detail::loaded_engine> loaded, const execution_options& options) {
    const device_scope scope(loaded->device);
    source_.reset(new detail::context_source(std::move(loaded), options));
    shapes_ = source_->tensors;
    needs_shapes_ = source_->loaded->ranged();
  }

  // Runs the engine, and returns on the host each output that `outputs` has no memory for. It waits for the
  // result unless every tensor is on the GPU. Without `stream` it uses the default stream, or, if every
  // tensor is on the host, one of its own. Throws for a wrong name, type or shape; nothing has run then.
  std::map<std::string, tensor> run(const std::map<std::string, tensor_view>& inputs,
                                    const std::map<std::string, tensor_view>& outputs = {},
                                    std::optional<cudaStream_t> stream = {}) {
    detail::context_source& from = source();
    std::vector<tensoracle_binding> bindings = from.tensors;
    const size_t input_count = from.loaded->inputs.size();
    bool all_on_host = true;
    for (const auto* given : {&inputs, &outputs}) {
      for (const auto& [name, view] : *given) {
        const size_t index = from.index_of(name);
        if ((index < input_count) != (given == &inputs)) {
          throw error(
              TENSORACLE_INVALID_ARGUMENT,
              "'" + name +
                  (index < input_count ? "' is an input, not an output" : "' is an output, not an input"));
        }
        bindings[index] = detail::bind(name, view);
        all_on_host &= view.on_host;
      }
    }
    for (const auto& input : from.loaded->inputs) {
      if (!inputs.count(input.first))
        throw error(TENSORACLE_INVALID_ARGUMENT, "input '" + input.first + "' is missing");
    }
    tensoracle_runner* runner = from.runner.get();
    void* chosen = stream ? *stream : all_on_host ? tensoracle_runner_stream(runner) : nullptr;
    std::map<std::string, tensor> results;
    if (input_count + outputs.size() < bindings.size()) {
      std::vector<tensoracle_binding> expected = bindings;
      from.barrier.call(tensoracle_runner_prepare, runner, expected.data(), expected.size(), chosen);
      for (size_t index = input_count; index < bindings.size(); ++index) {
        const std::string& name = from.loaded->names[index];
        if (outputs.count(name)) continue;
        const auto made = results.try_emplace(name, expected[index].dtype, detail::shape_of(expected[index]));
        bindings[index] = detail::bind(name, made.first->second);
      }
    }
    from.barrier.call(tensoracle_runner_launch, runner, bindings.data(), bindings.size(), chosen);
    return results;
  }

  // Sets the shapes of all ranged inputs for enqueue, and chooses the profile. Throws if one is missing or
  // out of range; nothing can then be enqueued until a call succeeds.
  void set_input_shapes(const std::map<std::string, dims>& shapes) {
    detail::context_source& from = source();
    raw_ = nullptr;
    needs_shapes_ = true;
    shapes_ = from.tensors;
    std::vector<tensoracle_binding> given, all = from.tensors;
    for (const auto& [name, shape] : shapes) given.push_back(detail::make_binding(name, shape));
    const auto number = detail::result_of<int32_t>(tensoracle_signature_select, from.signature.get(),
                                                   given.data(), given.size());
    for (const auto& [name, shape] : shapes)
      std::copy(shape.begin(), shape.end(), all[from.index_of(name)].shape);
    const device_scope scope(from.device);
    detail::context& chosen = from.for_raw_level(number);
    chosen.set_shapes(all.data());
    raw_ = &chosen;
    needs_shapes_ = false;
    shapes_ = std::move(all);
  }

  // A tensor's shape under the last set_input_shapes. Throws if it varies and none has succeeded.
  dims get_tensor_shape(const std::string& name) const {
    const dims shape = detail::shape_of(shapes_[source().index_of(name)]);
    if (!detail::varies(shape)) return shape;
    throw error(TENSORACLE_BAD_STATE, "the shape of '" + name + "' varies; call set_input_shapes first",
                "no_shapes");
  }
  tensoracle_dtype get_tensor_dtype(const std::string& name) const {
    return shapes_[source().index_of(name)].dtype;
  }

  // Issues one inference on `stream`, with a device address for every input and output. It neither copies nor
  // waits, and can be captured in a CUDA graph once it has run at the same shapes. The buffers must live
  // until the stream has finished with them.
  void enqueue(const std::map<std::string, const void*>& addresses, cudaStream_t stream) {
    detail::context_source& from = source();
    if (needs_shapes_) {
      throw error(TENSORACLE_BAD_STATE,
                  "the input shapes are not set; set_input_shapes must succeed before enqueue", "no_shapes");
    }
    std::vector<tensoracle_binding> given;
    for (const auto& [name, address] : addresses) given.push_back(detail::bind(name, {address}));
    detail::call(tensoracle_signature_check_addresses, from.signature.get(), given.data(), given.size());
    std::vector<void*> ordered;
    for (const std::string& name : from.loaded->names)
      ordered.push_back(const_cast<void*>(addresses.at(name)));
    if (!raw_) set_input_shapes({});
    const device_scope scope(from.device);
    raw_->enqueue(ordered.data(), stream);
  }

  // How the calls to run were carried out: see tensoracle_runner_statistics.
  document statistics() const { return document::from(tensoracle_runner_statistics, source().runner.get()); }

 private:
  friend class engine;

  detail::context_source& source() const {
    if (!source_) throw error(TENSORACLE_BAD_STATE, "this execution has been moved from", "closed");
    return *source_;
  }

  std::unique_ptr<detail::context_source, detail::destroy_on_device> source_;
  detail::context* raw_ = nullptr;
  std::vector<tensoracle_binding> shapes_;
  bool needs_shapes_ = false;
};

}  // namespace tensoracle
