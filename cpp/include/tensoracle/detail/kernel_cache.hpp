// TensorRT-RTX's compiled kernels, kept beside the entry so that later processes need not compile them.
#pragma once

#include <mutex>

#include "tensoracle/detail/backend.hpp"
#include "tensoracle/entry.hpp"

namespace tensoracle::detail {

// When TensorRT-RTX compiles kernels for a particular shape: in the background, at once, or never.
enum class strategy { lazy, eager, none };

#ifdef TRT_MAJOR_RTX

// Use it with its device current.
class kernel_cache {
 public:
  kernel_cache(nvinfer1::ICudaEngine& engine, const tensoracle_entry* stored, int device)
      : entry_(stored),
        device_(device),
        config_(engine.createRuntimeConfig()),
        cache_(config_ ? config_->createRuntimeCache() : nullptr) {
    if (!cache_) throw error(TENSORACLE_LOAD_FAILED, "TensorRT-RTX could not create a kernel cache");
    const blob saved = read();
    if (!saved) return;
    const complaints ignored;
    if (absorb(*cache_, saved)) {
      saved_size_ = tensoracle_blob_size(saved.get());
    } else {
      tensoracle_log(TENSORACLE_LOG_INFO,
                     "TensorRT-RTX refused the saved kernels; they will be compiled again");
    }
  }

  // Contexts that share a cache crash when used at once. Hold this to create, destroy or enqueue on one.
  std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex_); }

  void configure(nvinfer1::IRuntimeConfig& config, strategy when) {
    using kind = nvinfer1::DynamicShapesKernelSpecializationStrategy;
    config.setDynamicShapesKernelSpecializationStrategy(when == strategy::lazy    ? kind::kLAZY
                                                        : when == strategy::eager ? kind::kEAGER
                                                                                  : kind::kNONE);
    config.setRuntimeCache(*cache_);
  }

  // This takes 11 ms or more, unless `only_if_new` finds that some kernels are saved already.
  void save(bool only_if_new = false) {
    const auto held = lock();
    if (full_ || (only_if_new && saved_size_)) return;
    const complaints ignored;
    std::unique_ptr<nvinfer1::IHostMemory> content(cache_->serialize());
    // Kernels are only ever added, so the same size means the same kernels.
    if (!content || content->size() == saved_size_ || !has_room(*content)) return;
    const size_t size = content->size();
    // Keeps what other processes have saved. Two that save at once can lose kernels, but damage nothing.
    std::unique_ptr<nvinfer1::IRuntimeCache> merged;
    if (const blob saved = read(); saved && tensoracle_blob_size(saved.get()) != saved_size_) {
      merged.reset(config_->createRuntimeCache());
      if (merged && absorb(*merged, saved) && merged->deserialize(content->data(), size)) {
        if (nvinfer1::IHostMemory* both = merged->serialize()) content.reset(both);
      }
    }
    if (!has_room(*content)) return;
    call(tensoracle_entry_write_kernels, entry_, device_, content->data(), content->size());
    saved_size_ = size;
  }

 private:
  bool has_room(const nvinfer1::IHostMemory& content) {
    full_ = saved_size_ && !tensoracle_entry_has_room_for_kernels(entry_, content.size());
    return !full_;
  }
  blob read() const {
    return blob(result_of<tensoracle_blob*>(tensoracle_entry_read_kernels, entry_, device_));
  }
  static bool absorb(nvinfer1::IRuntimeCache& into, const blob& saved) {
    return into.deserialize(tensoracle_blob_data(saved.get()), tensoracle_blob_size(saved.get()));
  }

  const tensoracle_entry* entry_;
  int device_;
  std::unique_ptr<nvinfer1::IRuntimeConfig> config_;
  std::unique_ptr<nvinfer1::IRuntimeCache> cache_;
  std::mutex mutex_;
  size_t saved_size_ = 0;
  bool full_ = false;
};

#else

// TensorRT's plans hold their kernels, and its contexts share nothing.
struct kernel_cache {
  kernel_cache(nvinfer1::ICudaEngine&, const tensoracle_entry*, int) {}
  std::unique_lock<std::mutex> lock() { return {}; }
  void configure(nvinfer1::IRuntimeConfig&, strategy) {}
  void save(bool = false) {}
};

#endif

}  // namespace tensoracle::detail
