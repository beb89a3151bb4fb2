// Running an engine: tensors in and out, or the caller's own buffers and stream.
#pragma once

#include "tensoracle/detail/extents.hpp"
#include "tensoracle/detail/json.hpp"
#include "tensoracle/detail/loaded_engine.hpp"
#include "tensoracle/gpu.hpp"

namespace tensoracle {

// When TensorRT-RTX compiles kernels for a particular shape. TensorRT ignores it.
enum class specialization {
  automatic = TENSORACLE_SPECIALIZE_AUTO,  // run: for shapes that recur. enqueue: in the background.
  eager = TENSORACLE_SPECIALIZE_EAGER,     // at each new shape, before it runs. Choose it to capture enqueue.
  never = TENSORACLE_SPECIALIZE_NEVER
};

// GPU memory that executions of several engines can share: make it as large as the largest
// activation_bytes(). Their calls then take turns, on the GPU too. It is freed with its last copy and
// execution.
class activation_memory {
 public:
  explicit activation_memory(uint64_t size, int device = -1)
      : handle_(detail::result_of<tensoracle_activations*>(tensoracle_activations_create, device, size),
                tensoracle_activations_destroy) {}

  tensoracle_activations* get() const { return handle_.get(); }

 private:
  std::shared_ptr<tensoracle_activations> handle_;
};

struct execution_options {
  tensoracle::specialization specialization = tensoracle::specialization::automatic;
  bool cuda_graphs = true;  // whether run replays recurring calls as CUDA graphs
  // Whether a graph may be pointed at new addresses by rewriting its kernels' arguments. By default, unless
  // the engine has plugins.
  std::optional<bool> move_graphs = {};
  std::optional<activation_memory> activations = {};  // by default it has memory of its own
  // In these names, `*` is any text.
  // Each input's value. With them, run pads a call between buckets to the next, and cuts its outputs back.
  std::map<std::string, double> pad = {};
  // For each input, the output that stays on the GPU to be that input of the next call to run.
  std::map<std::string, std::string> state = {};
};

// One sequence of calls to an engine, from engine::create_execution. Give each thread its own to run them at
// once; threads that share one take turns. It keeps the engine loaded. Wait for what enqueue has issued
// before destroying it.
class execution {
 public:
  execution(tensoracle_engine* loaded, const execution_options& options) {
    tensoracle_execution_options wanted{};
    wanted.struct_size = sizeof wanted;
    wanted.activations = options.activations ? options.activations->get() : nullptr;
    wanted.specialization = static_cast<int32_t>(options.specialization);
    wanted.no_cuda_graphs = !options.cuda_graphs;
    if (options.move_graphs)
      wanted.move_graphs = *options.move_graphs ? TENSORACLE_MOVE_ALWAYS : TENSORACLE_MOVE_NEVER;
    detail::json::object values;
    for (const auto& [name, value] : options.pad) {
      values[name] = std::isfinite(value) ? detail::json(value)
                                          : detail::json(std::isnan(value) ? "nan"
                                                         : value > 0       ? "inf"
                                                                           : "-inf");
    }
    const detail::json pad = values, state = options.state;
    if (!values.empty()) wanted.pad = pad.c_str();
    wanted.state = state.c_str();
    detail::thread_barrier::around([&] {
      handle_.reset(detail::result_of<tensoracle_execution*>(tensoracle_execution_create, loaded, &wanted));
    });
    for (size_t index = 0; index < tensoracle_signature_count(signature()); ++index)
      detail::call(tensoracle_signature_get, signature(), index,
                   &tensors_.emplace_back(detail::make_binding({})));
  }

  // Runs the engine, and returns on the host each output that `outputs` has no memory for. It waits for the
  // result unless every tensor is on the GPU. Without `stream` it uses the default stream, or, if every
  // tensor is on the host, one of its own. State is left out, unless it is given to be set or read. An output
  // whose size depends on the data has its true shape; memory that is given for one must have its upper
  // bound's, and the lengths are then among the results. Throws for a wrong name, type or shape; nothing has
  // run then.
  std::map<std::string, tensor> run(const std::map<std::string, tensor_view>& inputs,
                                    const std::map<std::string, tensor_view>& outputs = {},
                                    std::optional<cudaStream_t> stream = {}) {
    const size_t input_count = tensoracle_signature_input_count(signature());
    std::vector<tensoracle_binding> bindings = tensors_;
    std::vector<bool> given(bindings.size());
    bool all_on_host = true;
    for (const auto* views : {&inputs, &outputs}) {
      for (const auto& [name, view] : *views) {
        const auto find = views == &inputs ? tensoracle_signature_find_input : tensoracle_signature_find;
        const auto index = detail::result_of<size_t>(find, signature(), name.c_str());
        if ((index < input_count) != (views == &inputs)) {
          throw error(
              TENSORACLE_INVALID_ARGUMENT,
              "'" + name +
                  (index < input_count ? "' is an input, not an output" : "' is an output, not an input"));
        }
        bindings[index] = detail::bind(name, view);
        given[index] = true;
        all_on_host &= view.on_host;
      }
    }
    for (size_t index = 0; index < input_count; ++index) {
      if (!given[index] && !is_state(index))
        throw error(TENSORACLE_INVALID_ARGUMENT,
                    "input '" + std::string(tensors_[index].name) + "' is missing");
    }
    void* chosen = stream ? *stream : all_on_host ? tensoracle_execution_stream(handle()) : nullptr;
    std::map<std::string, tensor> results;
    bool has_lengths = false;
    for (size_t index = input_count; index < bindings.size(); ++index) {
      if (!is_length(index)) continue;
      has_lengths = true;
      if (given[index])
        throw error(TENSORACLE_INVALID_ARGUMENT,
                    "'" + std::string(tensors_[index].name) + "' is a length, which run reads itself");
    }
    if (input_count + outputs.size() < bindings.size()) {
      std::vector<tensoracle_binding> expected = bindings;
      call(tensoracle_execution_prepare, expected.data(), expected.size(), chosen);
      for (size_t index = input_count; index < bindings.size(); ++index) {
        if (given[index] || is_state(index)) continue;
        const auto made = results.try_emplace(tensors_[index].name, expected[index].dtype,
                                              detail::shape_of(expected[index]));
        bindings[index] = detail::bind(made.first->first, made.first->second);
      }
    }
    call(tensoracle_execution_launch, bindings.data(), bindings.size(), chosen);
    if (has_lengths) trim(bindings, given, results);
    return results;
  }

  // Compiles and captures every bucket, and any other profile at its optimum, so that no call waits for that.
  // It saves the kernels, and resets the state.
  void warm_up() {
    for (size_t left = 1; left;) call(tensoracle_execution_warm_up, &left);
  }

  // The next call to run starts from a state of zeros.
  void reset() { call(tensoracle_execution_reset); }

  // Sets the shapes of all ranged inputs for enqueue, and chooses the profile. A shape tensor gives its
  // values. Throws if one is missing or out of range; nothing can then be enqueued until a call succeeds.
  void set_input_shapes(const std::map<std::string, dims>& shapes) {
    call(tensoracle_execution_clear_shapes);
    const std::vector<tensoracle_binding> inputs = detail::bind_extents(signature(), shapes);
    call(tensoracle_execution_set_shapes, inputs.data(), inputs.size());
  }

  // A tensor's shape under the last set_input_shapes. Throws if it varies and none has succeeded.
  dims get_tensor_shape(const std::string& name) const {
    tensoracle_binding found = detail::make_binding(name);
    call(tensoracle_execution_get_tensor, name.c_str(), &found);
    return detail::shape_of(found);
  }
  tensoracle_dtype get_tensor_dtype(const std::string& name) const {
    return tensors_[detail::result_of<size_t>(tensoracle_signature_find, signature(), name.c_str())].dtype;
  }

  // Issues one inference on `stream`, with a device address for every input and output but the shape tensors.
  // It neither copies nor waits, and can be captured in a CUDA graph once it has run at the same shapes. The
  // buffers must live until the stream has finished with them.
  void enqueue(const std::map<std::string, const void*>& addresses, cudaStream_t stream) {
    std::vector<tensoracle_binding> given;
    for (const auto& [name, address] : addresses) given.push_back(detail::bind(name, {address}));
    call(tensoracle_execution_enqueue, given.data(), given.size(), stream);
  }

  // How the calls to run were carried out: see tensoracle_execution_statistics.
  document statistics() const { return document::from(tensoracle_execution_statistics, handle()); }

 private:
  tensoracle_execution* handle() const {
    if (!handle_) throw error(TENSORACLE_BAD_STATE, "this execution has been moved from", "closed");
    return handle_.get();
  }
  const tensoracle_signature* signature() const { return tensoracle_execution_signature(handle()); }
  bool is_state(size_t index) const { return tensoracle_signature_is_state(signature(), index) != 0; }

  bool is_length(size_t index) const { return tensoracle_signature_is_length(signature(), index) != 0; }

  // Cuts the results to their true shapes. The lengths stay among them only if some output is the caller's.
  void trim(std::vector<tensoracle_binding>& bindings, const std::vector<bool>& given,
            std::map<std::string, tensor>& results) const {
    detail::call(tensoracle_signature_trim, signature(), bindings.data(), bindings.size());
    const size_t first = tensoracle_signature_input_count(signature());
    const bool keeps_lengths =
        std::count(given.begin() + static_cast<ptrdiff_t>(first), given.end(), true) != 0;
    for (size_t index = first; index < bindings.size(); ++index) {
      const auto result = results.find(tensors_[index].name);
      if (result == results.end()) continue;
      if (is_length(index) && !keeps_lengths) {
        results.erase(result);
      } else if (const dims shape = detail::shape_of(bindings[index]); shape != result->second.shape()) {
        result->second = tensor(result->second.dtype(), shape, result->second.data());
      }
    }
  }

  template <class Function, class... Arguments>
  void call(Function function, Arguments... arguments) const {
    detail::thread_barrier::around([&] { detail::call(function, handle(), arguments...); });
  }

  detail::owned<tensoracle_execution, tensoracle_execution_destroy> handle_;
  std::vector<tensoracle_binding> tensors_;  // as the engine declares them
};

}  // namespace tensoracle
