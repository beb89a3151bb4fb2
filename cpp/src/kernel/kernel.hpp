// One named kernel of a bundle: choosing among its cubins, loading them and launching them.
#pragma once

#include <map>
#include <mutex>

#include "bundle/bundle.hpp"
#include "cuda/driver.hpp"

namespace tensoracle::core {

// A cubin that is ready on one device.
struct LoadedCubin {
  const Cubin* cubin = nullptr;
  CUkernel handle = nullptr;
  uint32_t max_threads = 0, max_dynamic_shared_memory = 0;
};

// Thread-safe. CUDA's library handles belong to no context, so what is remembered here is for a device, and
// contexts may come and go.
class Kernel {
 public:
  // `name` must be a kernel of the bundle.
  Kernel(std::shared_ptr<const Bundle> bundle, std::string name);
  ~Kernel();

  const std::string& name() const { return name_; }
  const Signature& signature() const { return cubins_[0]->signature; }

  // The cubin that a launch would use on a GPU of that capability; 0 asks `device`.
  const Cubin& select(const tensoracle_argument* arguments, size_t count, int capability, int device) const;
  // Refuses what no GPU would accept, as a launch does.
  void check(const tensoracle_launch& how, const tensoracle_argument* arguments, size_t count) const;
  void launch(const tensoracle_launch& how, const tensoracle_argument* arguments, size_t count);
  // Loads the best cubin of every variant.
  void load(int device);
  // Calls `use` with a context of the device current. An empty variant is the most specialised one.
  void with_variant(std::string_view variant, int device, const std::function<void(const LoadedCubin&)>& use);

 private:
  // The best cubin of each variant, the most specialised first. Never empty.
  std::vector<const Cubin*> runnable_on(int capability) const;
  const Cubin& first_met(const std::vector<const Cubin*>& cubins, const uint64_t* slots) const;
  void pack(const tensoracle_launch& how, const tensoracle_argument* arguments, size_t count,
            uint64_t* slots) const;

  // These need the mutex.
  const std::vector<const Cubin*>& runnable_on_device(int device);
  const LoadedCubin& loaded(const Cubin& cubin, int device);

  std::shared_ptr<const Bundle> bundle_;
  std::string name_;
  std::vector<const Cubin*> cubins_;  // the most specialised first

  std::mutex mutex_;
  std::map<int, std::vector<const Cubin*>> runnable_;
  std::map<const Cubin*, CUlibrary> libraries_;
  std::map<std::pair<const Cubin*, int>, LoadedCubin> loaded_;
};

// Why the driver refused a cubin, where the cause is the driver's age; otherwise "".
std::string old_driver_advice(CUresult result, int driver_version);

}  // namespace tensoracle::core
