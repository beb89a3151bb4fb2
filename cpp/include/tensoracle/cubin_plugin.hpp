// A TensorRT plugin that runs the kernels of an embedded bundle (docs/plugins.md). Derive from cubin_plugin,
// and name the classes once in the library:
//
//   TENSORACLE_CUBIN_PLUGINS(my_plugin, my_other_plugin)
//
// The library needs TensorRT's headers and links only libtensoracle, so one build serves the full and the
// lean runtime.
#pragma once

#include "tensoracle/cubin_plugin_adapter.hpp"

// Defined by the bundle's bundle.cpp.
extern "C" __attribute__((visibility("hidden"))) const void* tensoracle_embedded_file(const char* name,
                                                                                      size_t* size);

// Defines the two functions by which TensorRT registers a library. Use it outside any namespace.
#define TENSORACLE_CUBIN_PLUGINS(...)                                                                       \
  static ::tensoracle::detail::plugin_library tensoracle_this_library(tensoracle_embedded_file);            \
  extern "C" __attribute__((visibility("default"))) void setLoggerFinder(nvinfer1::ILoggerFinder* finder) { \
    tensoracle_this_library.set_finder(finder);                                                             \
  }                                                                                                         \
  extern "C" __attribute__((visibility("default"))) nvinfer1::IPluginCreatorInterface* const* getCreators(  \
      int32_t& count) {                                                                                     \
    count = 0;                                                                                              \
    return tensoracle_this_library.attempt("the library", "getCreators", nullptr, [&] {                     \
      static ::tensoracle::detail::creator_list<__VA_ARGS__> creators(tensoracle_this_library);             \
      return creators.get(count);                                                                           \
    });                                                                                                     \
  }
