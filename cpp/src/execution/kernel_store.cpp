#include "execution/kernel_store.hpp"

#include "abi/log.hpp"
#include "store/related_kernels.hpp"

namespace tensoracle::core {

// Each further profile, as each bucket, has kernels of its own.
KernelStore::KernelStore(BackendCalls& backend, const tensoracle_entry& entry, int device, size_t profiles)
    : backend_(backend), entry_(entry), device_(device), allowance_(profiles > 1 ? profiles << 21 : 0) {
  std::optional<EngineFile> saved = entry_.read_side("kernels", device_);
  const bool own = saved.has_value();
  if (!own) saved = find_related_kernels(entry_, device_);
  if (!saved) return;
  const std::string_view bytes = saved->section("data");
  int32_t accepted = 0;
  backend_.call(backend_.table.import_kernels, bytes.data(), bytes.size(), &accepted);
  if (!accepted) log_info("TensorRT-RTX refused the saved kernels; they will be compiled again");
  // Another entry's are saved again under this one, so that they travel with it and outlive the other.
  began_with_own_ = accepted && own;
  if (began_with_own_) saved_size_ = bytes.size();
}

void KernelStore::note_context() {
  if (saved_size_ == 0) save();
}

void KernelStore::note_shapes(size_t hash) {
  constexpr size_t kRememberedShapes = 4096;
  const std::lock_guard lock(noting_);
  if (shapes_seen_.size() >= kRememberedShapes) shapes_seen_.clear();
  if (shapes_seen_.insert(hash).second) note_change();
}

void KernelStore::note_change() {
  if (!full_ && !changed_.exchange(true)) reminder_ = true;
}

void KernelStore::save_changes() {
  // A save that another thread has begun must end first: the process may be about to.
  const std::lock_guard lock(saving_);
  if (changed_) save();
}

void KernelStore::save() {
  const std::lock_guard lock(saving_);
  changed_ = false;
  if (full_) return;
  try {
    auto turn = backend_.turn();
    std::string content = backend_.bytes_of(backend_.table.export_kernels);
    turn.unlock();
    const size_t size = content.size();
    // Kernels are only ever added, so the same size means the same kernels.
    if (size == 0 || size == saved_size_ || !has_room(size)) return;
    content = merged_with_saved(std::move(content));
    if (!has_room(content.size())) return;
    entry_.write_side("kernels", device_, kernel_facts(entry_, device_), content);
    saved_size_ = size;
  } catch (...) {
    note_change();
    throw;
  }
}

bool KernelStore::has_room(size_t size) {
  // TensorRT-RTX 1.6 takes about 0.1 s and up to 30 MB of host memory to load each MiB.
  constexpr size_t kMaxMebibytes = 8;
  full_ = saved_size_ != 0 && size > allowance_ + (kMaxMebibytes << 20);
  if (full_) {
    log_warning("TensorRT-RTX has compiled more than ", kMaxMebibytes, " MiB of kernels for ",
                quote(entry_.name()),
                ", so no more are saved. Each new shape makes a call wait for the compiler, and keeps host "
                "memory until the engine is closed. Pad the inputs to fewer shapes.");
  }
  return !full_;
}

// Keeps what other processes have saved. Two that save at once can lose kernels, but damage nothing.
std::string KernelStore::merged_with_saved(std::string content) {
  const std::optional<EngineFile> saved = entry_.read_side("kernels", device_);
  if (!saved || saved->section("data").size() == saved_size_) return content;
  const std::string_view others = saved->section("data");
  std::string merged = backend_.bytes_of(backend_.table.merge_kernels, others.data(), others.size(),
                                         content.data(), content.size());
  return merged.empty() ? content : merged;
}

}  // namespace tensoracle::core
