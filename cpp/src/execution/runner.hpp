// Runs an engine as fast as each call allows.
//
// A graph is valid only while the context that it was captured from keeps its shape. So shapes share one
// general context for each profile until they recur, and then each gets a context of its own, a lane, with
// its graphs.
#pragma once

#include <map>
#include <memory>

#include "execution/graph_cache.hpp"
#include "execution/stream_order.hpp"
#include "signature/signature.hpp"

struct tensoracle_runner {
  tensoracle_runner(const tensoracle_signature& engine, const tensoracle_runner_options& options,
                    const tensoracle_context_callbacks& callbacks);
  ~tensoracle_runner();

  void prepare(tensoracle_binding* bindings, CUstream stream);
  void launch(const tensoracle_binding* bindings, CUstream stream);
  tensoracle::core::Json statistics() const;

  void* workspace() const { return workspace_.data(); }
  CUstream stream() const { return order_.own(); }

  const tensoracle_signature& signature;
  const int device;
  const CUcontext cuda_context;

 private:
  using Addresses = tensoracle::core::Addresses;
  using ShapeKey = std::vector<int64_t>;

  // One of the caller's contexts.
  struct Context {
    ~Context() {
      if (handle) callbacks.destroy(callbacks.user, handle);
    }
    const tensoracle_context_callbacks& callbacks;
    void* handle = nullptr;
    uint64_t layout = 0;  // the one that its shapes are set to
    uint64_t shape_changes = 0;
  };

  struct Lane {
    std::unique_ptr<Context> context;
    tensoracle::core::GraphCache graphs;
    bool warm =
        false;  // TensorRT finishes setting a shape during the first enqueue, which cannot be captured
  };

  // What follows from one set of input shapes.
  struct Layout {
    uint64_t id = 0, uses = 0, streak = 0, last_use = 0;
    int profile = 0;
    std::vector<tensoracle_binding> tensors;
    std::vector<size_t> sizes, offsets;  // bytes, and places in the staging buffers
    size_t staging_size = 0;
    std::unique_ptr<Lane> lane;
  };

  Layout& layout_for(const tensoracle_binding* bindings);
  Layout make_layout(const tensoracle_binding* bindings);
  void check_outputs(const Layout& layout, const tensoracle_binding* bindings) const;
  std::unique_ptr<Context> make_context(int profile, bool specialized);
  Context& general_context(int profile);
  void set_shapes(Context& context, Layout& layout);
  void promote_if_due(Layout& layout);
  bool place(const Layout& layout, const tensoracle_binding* bindings, bool all_staged);
  std::vector<Addresses> trial_placements(const Layout& layout);
  CUgraphExec choose_graph(Layout& layout, const tensoracle_binding* bindings);
  void copy(const Layout& layout, const tensoracle_binding* bindings, bool inputs, CUstream stream);

  const tensoracle_context_callbacks callbacks_;
  const bool cuda_graphs_, specializes_;
  const uint32_t max_shape_changes_;
  tensoracle::core::StreamOrder order_;
  tensoracle::core::cuda::Buffer workspace_, staging_, pinned_;
  std::map<int, std::unique_ptr<Context>> general_;
  std::map<ShapeKey, Layout> layouts_;

  // Kept between calls so that a call allocates nothing.
  ShapeKey key_;
  Addresses addresses_;
  uint64_t calls_ = 0, layouts_made_ = 0, enqueues_ = 0, captures_ = 0;
  uint64_t replays_ = 0, moved_replays_ = 0, staged_replays_ = 0;
};
