#include <algorithm>

#include "abi/json.hpp"
#include "abi/structs.hpp"
#include "kernel/kernel.hpp"
#include "platform/file.hpp"

using namespace tensoracle::core;

struct tensoracle_kernel {
  std::shared_ptr<Kernel> kernel;
};

// Handles to one kernel share its loaded code.
struct tensoracle_bundle {
  explicit tensoracle_bundle(Bundle verified) : bundle(std::make_shared<const Bundle>(std::move(verified))) {
    for (const Cubin& cubin : bundle->cubins) {
      std::shared_ptr<Kernel>& kernel = kernels[cubin.kernel];
      if (!kernel) kernel = std::make_shared<Kernel>(bundle, cubin.kernel);
    }
  }

  std::shared_ptr<const Bundle> bundle;
  std::map<std::string, std::shared_ptr<Kernel>> kernels;
};

namespace {

std::string_view view(const void* data, size_t size) {
  return size ? std::string_view(static_cast<const char*>(required(data, "data")), size) : std::string_view();
}

Kernel& kernel_of(const tensoracle_kernel* handle) { return *required(handle, "kernel")->kernel; }

Json choice_of(const Cubin& cubin) {
  return {{"variant", cubin.variant}, {"architecture", cubin.architecture}, {"file", cubin.file}};
}

CUfunction function_for_blocks_of(uint32_t threads, const LoadedCubin& ready) {
  if (threads == 0 || threads > ready.max_threads) {
    fail(TENSORACLE_INVALID_ARGUMENT, "kernel ", quote(ready.cubin->kernel), " runs blocks of 1 to ",
         ready.max_threads, " threads, not ", threads);
  }
  CUfunction function = nullptr;
  TENSORACLE_CUDA(cuKernelGetFunction, &function, ready.handle);
  return function;
}

uint32_t active_blocks(const LoadedCubin& ready, uint32_t threads, uint32_t shared_memory) {
  const CUfunction function = function_for_blocks_of(threads, ready);
  if (shared_memory > ready.max_dynamic_shared_memory) return 0;
  int blocks = 0;
  TENSORACLE_CUDA(cuOccupancyMaxActiveBlocksPerMultiprocessor, &blocks, function, static_cast<int>(threads),
                  shared_memory);
  return static_cast<uint32_t>(blocks);
}

}  // namespace

tensoracle_status tensoracle_cubin_describe(const void* data, size_t size, const char* label,
                                            tensoracle_document** description, tensoracle_error** error) {
  return guard(error, [&] {
    required(description, "description");
    const Blame blame{TENSORACLE_CORRUPT_CUBIN, quote(required(label, "label"))};
    const Image image = read_image({view(data, size), blame});
    Json kernels = Json::array();
    for (const Module& module : image.modules) {
      for (const KernelFacts& kernel : module.kernels) {
        Json parameters = Json::array();
        for (const ParameterSlot& slot : kernel.parameters) {
          parameters.push_back({{"offset", slot.offset}, {"size", slot.size}});
        }
        kernels.push_back({{"symbol", kernel.symbol},
                           {"architecture", module.architecture.name()},
                           {"parameters", std::move(parameters)},
                           {"registers", kernel.registers},
                           {"shared_memory", kernel.shared_memory},
                           {"stack", kernel.stack}});
      }
    }
    *description = make_document({{"format", image.format},
                                  {"architecture", architecture_names(image.architectures())},
                                  {"kernels", std::move(kernels)}});
  });
}

tensoracle_status tensoracle_cubin_check(const char* declaration, const void* data, size_t size,
                                         const char* label, tensoracle_error** error) {
  return guard(error, [&] {
    const Declaration declared = parse_declaration(required(declaration, "declaration"));
    if (!data) return;
    const Blame corrupt{TENSORACLE_CORRUPT_CUBIN, quote(required(label, "label"))};
    check_declaration(declared, read_image({view(data, size), corrupt}),
                      {TENSORACLE_INVALID_ARGUMENT, corrupt.what});
  });
}

tensoracle_status tensoracle_bundle_open(const char* root, tensoracle_bundle** bundle,
                                         tensoracle_error** error) {
  return guard(error, [&] {
    required(bundle, "bundle");
    *bundle = new tensoracle_bundle(open_bundle(required(root, "root")));
  });
}

tensoracle_status tensoracle_bundle_read(tensoracle_bundle_reader reader, void* context, const char* label,
                                         tensoracle_bundle** bundle, tensoracle_error** error) {
  return guard(error, [&] {
    required(reader, "reader");
    required(bundle, "bundle");
    const auto read = [&](const std::string& name, uint64_t limit) -> std::optional<std::string> {
      const void* data = nullptr;
      size_t size = 0;
      if (reader(context, name.c_str(), limit, &data, &size) != 0) {
        fail(TENSORACLE_CALLBACK_FAILED, "the reader could not supply ", quote(name));
      }
      if (!data) return std::nullopt;
      return std::string(view(data, size).substr(0, limit + 1));
    };
    *bundle = new tensoracle_bundle(read_bundle(read, required(label, "label")));
  });
}

void tensoracle_bundle_destroy(tensoracle_bundle* bundle) { delete bundle; }

const char* tensoracle_bundle_digest(const tensoracle_bundle* bundle) {
  return bundle ? bundle->bundle->digest.c_str() : "";
}

tensoracle_status tensoracle_bundle_manifest(const tensoracle_bundle* bundle, tensoracle_document** manifest,
                                             tensoracle_error** error) {
  return guard(error, [&] {
    required(manifest, "manifest");
    *manifest = make_document(
        parse_json(required(bundle, "bundle")->bundle->manifest, TENSORACLE_BAD_BUNDLE, kManifestName));
  });
}

tensoracle_status tensoracle_bundle_check_plugin(const tensoracle_bundle* bundle, const char* path,
                                                 tensoracle_error** error) {
  return guard(error, [&] {
    const Mapping library(File(required(path, "path")));
    check_embedding(*required(bundle, "bundle")->bundle, library.bytes(), path);
  });
}

tensoracle_status tensoracle_bundle_check_plugin_bytes(const tensoracle_bundle* bundle, const void* data,
                                                       size_t size, const char* label,
                                                       tensoracle_error** error) {
  return guard(error, [&] {
    check_embedding(*required(bundle, "bundle")->bundle, view(data, size), required(label, "label"));
  });
}

tensoracle_status tensoracle_bundle_kernel(const tensoracle_bundle* bundle, const char* name,
                                           tensoracle_kernel** kernel, tensoracle_error** error) {
  return guard(error, [&] {
    required(kernel, "kernel");
    const auto found = required(bundle, "bundle")->kernels.find(required(name, "name"));
    if (found == bundle->kernels.end()) {
      std::string present;
      for (const auto& entry : bundle->kernels) present += (present.empty() ? "" : ", ") + quote(entry.first);
      throw Error(TENSORACLE_INVALID_ARGUMENT,
                  text(quote(bundle->bundle->label), " has no kernel ", quote(name), "; it has ", present),
                  "no_kernel");
    }
    *kernel = new tensoracle_kernel{found->second};
  });
}

void tensoracle_kernel_destroy(tensoracle_kernel* kernel) { delete kernel; }

tensoracle_status tensoracle_kernel_describe(const tensoracle_kernel* kernel,
                                             tensoracle_document** description, tensoracle_error** error) {
  return guard(error, [&] {
    required(description, "description");
    Json signature = Json::array();
    for (const Parameter& parameter : kernel_of(kernel).signature()) {
      signature.push_back(Json::array({parameter.name, parameter.type}));
    }
    *description = make_document({{"name", kernel_of(kernel).name()}, {"signature", std::move(signature)}});
  });
}

tensoracle_status tensoracle_kernel_load(tensoracle_kernel* kernel, int32_t device,
                                         tensoracle_error** error) {
  return guard(error, [&] { kernel_of(kernel).load(device); });
}

tensoracle_status tensoracle_kernel_launch(tensoracle_kernel* kernel, const tensoracle_launch* launch,
                                           const tensoracle_argument* arguments, size_t count,
                                           tensoracle_error** error) {
  return guard(error, [&] { kernel_of(kernel).launch(read_struct(launch, "launch"), arguments, count); });
}

tensoracle_status tensoracle_kernel_select(const tensoracle_kernel* kernel,
                                           const tensoracle_argument* arguments, size_t count,
                                           int32_t compute_capability, int32_t device,
                                           tensoracle_document** choice, tensoracle_error** error) {
  return guard(error, [&] {
    required(choice, "choice");
    *choice =
        make_document(choice_of(kernel_of(kernel).select(arguments, count, compute_capability, device)));
  });
}

tensoracle_status tensoracle_kernel_attributes(tensoracle_kernel* kernel, const char* variant, int32_t device,
                                               tensoracle_document** attributes, tensoracle_error** error) {
  return guard(error, [&] {
    required(attributes, "attributes");
    kernel_of(kernel).with_variant(variant ? variant : "", device, [&](const LoadedCubin& ready) {
      const CUfunction function = function_for_blocks_of(1, ready);
      Json found = choice_of(*ready.cubin);
      for (const auto& [field, attribute] : {
               std::pair{"registers", CU_FUNC_ATTRIBUTE_NUM_REGS},
               {"shared_memory", CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES},
               {"max_dynamic_shared_memory", CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES},
               {"local_memory", CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES},
               {"constant_memory", CU_FUNC_ATTRIBUTE_CONST_SIZE_BYTES},
               {"max_threads_per_block", CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK},
               {"ptx_version", CU_FUNC_ATTRIBUTE_PTX_VERSION},
               {"binary_version", CU_FUNC_ATTRIBUTE_BINARY_VERSION},
           }) {
        int value = 0;
        TENSORACLE_CUDA(cuFuncGetAttribute, &value, attribute, function);
        found[field] = value;
      }
      *attributes = make_document(std::move(found));
    });
  });
}

tensoracle_status tensoracle_kernel_active_blocks(tensoracle_kernel* kernel, const char* variant,
                                                  int32_t device, uint32_t threads, uint32_t shared_memory,
                                                  uint32_t* blocks, tensoracle_error** error) {
  return guard(error, [&] {
    required(blocks, "blocks");
    kernel_of(kernel).with_variant(variant ? variant : "", device, [&](const LoadedCubin& ready) {
      *blocks = active_blocks(ready, threads, std::max(shared_memory, ready.cubin->dynamic_shared_memory));
    });
  });
}

tensoracle_status tensoracle_kernel_available_shared_memory(tensoracle_kernel* kernel, const char* variant,
                                                            int32_t device, uint32_t threads, uint32_t blocks,
                                                            uint32_t* shared_memory,
                                                            tensoracle_error** error) {
  return guard(error, [&] {
    required(shared_memory, "shared_memory");
    kernel_of(kernel).with_variant(variant ? variant : "", device, [&](const LoadedCubin& ready) {
      if (const uint32_t most = active_blocks(ready, threads, 0); blocks == 0 || blocks > most) {
        fail(TENSORACLE_INVALID_ARGUMENT, "a multiprocessor runs 1 to ", most, " blocks of ", threads,
             " threads of kernel ", quote(ready.cubin->kernel), ", not ", blocks);
      }
      // Searched for, so that the answer agrees with the other query, each block's reserved memory included.
      uint32_t fits = 0, too_much = ready.max_dynamic_shared_memory + 1;
      while (too_much - fits > 1) {
        const uint32_t middle = fits + (too_much - fits) / 2;
        (active_blocks(ready, threads, middle) >= blocks ? fits : too_much) = middle;
      }
      *shared_memory = fits;
    });
  });
}
