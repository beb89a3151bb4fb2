cmake_minimum_required(VERSION 3.26...4.0)
project(layer_norm_plugin LANGUAGES CXX)

find_package(tensoracle CONFIG REQUIRED)

tensoracle_add_cubin_plugin(TARGET layer_norm SOURCES plugin.cpp
  KERNELS kernels/kernels.toml BUNDLE_ROOT "${CMAKE_CURRENT_BINARY_DIR}/bundle")

install(TARGETS layer_norm LIBRARY DESTINATION layer_norm_plugin)
# The library needs only its embedded copy. This one lets `tensoracle-bundle inspect` check the wheel.
install(DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/bundle" DESTINATION layer_norm_plugin PATTERN bundle.cpp EXCLUDE)
