// Opening an engine from a graph function: from the cache if it is there, and otherwise built and saved.
//
// A graph function takes (nvinfer1::INetworkDefinition&, const weights_view&), and may take a constant_pool&
// as well. It is called at most once, on the caller's thread: always if there is no graph_version, and
// otherwise only to build or to check the graph. An exception from it reaches the caller as it is, and leaves
// nothing behind.
#pragma once

#include "tensoracle/detail/build.hpp"
#include "tensoracle/engine.hpp"

namespace tensoracle {
namespace detail {

template <class Graph>
graph_function as_graph_function(Graph& graph) {
  return [&graph](nvinfer1::INetworkDefinition& network, const weights_view& declared,
                  [[maybe_unused]] constant_pool& constants) {
    if constexpr (std::is_invocable_v<Graph&, decltype(network), decltype(declared), constant_pool&>) {
      graph(network, declared, constants);
    } else {
      graph(network, declared);
    }
  };
}

inline void add_sample(tensoracle_request* request, const sample& given) {
  std::vector<tensoracle_binding> bindings;
  for (const auto* side : {&given.inputs, &given.outputs}) {
    for (const auto& [name, values] : *side) bindings.push_back(detail::bind(name, values));
  }
  call(tensoracle_request_add_sample, request, bindings.data(), bindings.size(), given.atol, given.rtol);
}

inline entry_handle resolve(const builder_options& options, const graph_function& graph, int device,
                            bool will_load) {
  const owned<tensoracle_request, tensoracle_request_destroy> request(result_of<tensoracle_request*>(
      tensoracle_request_create, encode_declaration(options, describe_backend(), device, will_load).c_str()));
  for (const sample& given : options.samples) add_sample(request.get(), given);

  struct job {
    const builder_options& options;
    const graph_function& graph;
    int device;
    callback_barrier barrier;
    std::unique_ptr<defined_network> network;
  } work{options, graph, device, {}, {}};
  tensoracle_request_callbacks callbacks{};
  callbacks.struct_size = sizeof callbacks;
  callbacks.user = &work;
  callbacks.build = [](void* user, [[maybe_unused]] tensoracle_request* wish,
                       [[maybe_unused]] const tensoracle_weights* opened,
                       [[maybe_unused]] int32_t define_only) {
    job& self = *static_cast<job*>(user);
    return self.barrier.run([&] {
#ifndef TENSORACLE_TENSORRT_LEAN  // The lean library has no builder, and the core never asks it to build.
      register_declared_plugins(self.options);
      std::optional<device_scope> scope;
      if (!is_rtx) scope.emplace(self.device);
      if (!self.network)
        self.network = std::make_unique<defined_network>(self.graph, wish, weights_view(opened));
      if (!define_only) std::exchange(self.network, nullptr)->build();
#endif
    });
  };
  tensoracle_entry* found = nullptr;
  work.barrier.call(tensoracle_request_resolve, request.get(), &callbacks, &found);
  return entry_handle(found);
}

}  // namespace detail

// The engine for a declaration, loaded. One that cannot be saved is returned all the same, with a warning.
template <class Graph>
engine open_engine(const builder_options& options, Graph&& graph) {
  const detail::starting_device device(options.device);
  return {detail::resolve(options, detail::as_graph_function(graph), device.ordinal, true), device.ordinal,
          options.io};
}

// Makes sure that the cache has the engine, and loads nothing. With TensorRT-RTX it needs no GPU.
template <class Graph>
entry build_engine(const builder_options& options, Graph&& graph) {
  return entry(detail::resolve(options, detail::as_graph_function(graph), options.device, false).get());
}

}  // namespace tensoracle
