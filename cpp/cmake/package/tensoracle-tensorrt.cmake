# The folders that may hold NVIDIA's wheels: the one that holds this SDK, and the others that Python searches.
function(_tensoracle_site_folders variable)
  cmake_path(CONVERT "$ENV{PYTHONPATH}" TO_CMAKE_PATH_LIST searched)
  set(${variable} "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../../../../.." ${searched} ${Python_SITEARCH} PARENT_SCOPE)
endfunction()

function(_tensoracle_add_tensorrt_headers target)
  find_path(TENSORRT_INCLUDE_DIR NvInferRuntime.h HINTS ENV TENSORRT_INCLUDE_DIR)
  if(NOT EXISTS "${TENSORRT_INCLUDE_DIR}/NvInferRuntime.h")
    message(FATAL_ERROR "TensorRT's headers were not found. Set TENSORRT_INCLUDE_DIR to the folder of NvInfer.h.")
  endif()
  # TensorRT's headers include the CUDA runtime's, which two wheels can supply.
  _tensoracle_site_folders(sites)
  set(cuda_hints ${sites} "$ENV{CUDA_HOME}/include")
  find_path(TENSORACLE_CUDA_INCLUDE_DIR cuda_runtime_api.h HINTS ${cuda_hints} PATHS /usr/local/cuda/include
    PATH_SUFFIXES nvidia/cu13/include nvidia/cuda_runtime/include)
  find_path(TENSORACLE_CUDA_CRT_INCLUDE_DIR crt/host_defines.h HINTS ${cuda_hints} PATHS /usr/local/cuda/include
    PATH_SUFFIXES nvidia/cu13/include nvidia/cuda_nvcc/include)
  if(NOT TENSORACLE_CUDA_INCLUDE_DIR OR NOT TENSORACLE_CUDA_CRT_INCLUDE_DIR)
    message(FATAL_ERROR "CUDA's headers were not found. Install nvidia-cuda-runtime and nvidia-cuda-crt, or set CUDA_HOME.")
  endif()

  target_compile_features(${target} PRIVATE cxx_std_17)
  target_include_directories(${target} SYSTEM PRIVATE
    "${TENSORRT_INCLUDE_DIR}" "${TENSORACLE_CUDA_INCLUDE_DIR}" "${TENSORACLE_CUDA_CRT_INCLUDE_DIR}")
endfunction()

# tensoracle_link_tensorrt(<target> [LEAN])
#
# Gives a target what builder.hpp and engine.hpp need. The headers at TENSORRT_INCLUDE_DIR decide between TensorRT and
# TensorRT-RTX. The library is TENSORRT_LIBRARY, or else the one beside the headers, in a wheel, or on the system.
# LEAN links TensorRT's lean runtime, which loads engines and cannot build them. See docs/cpp.md.
function(tensoracle_link_tensorrt target)
  cmake_parse_arguments(PARSE_ARGV 1 ARG "LEAN" "" "")
  if(ARG_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "usage: tensoracle_link_tensorrt(<target> [LEAN])")
  endif()
  _tensoracle_add_tensorrt_headers(${target})

  file(STRINGS "${TENSORRT_INCLUDE_DIR}/NvInferVersion.h" version REGEX "^#define TRT_MAJOR_[A-Z]+ +[0-9]+")
  string(REGEX MATCH "[0-9]+" major "${version}")
  if(version MATCHES "RTX" AND ARG_LEAN)
    message(FATAL_ERROR "${TENSORRT_INCLUDE_DIR} has the headers of TensorRT-RTX, which has no lean runtime.")
  elseif(version MATCHES "RTX")
    set(name tensorrt_rtx)
    set(wheel tensorrt_rtx_libs)
  elseif(ARG_LEAN)
    set(name nvinfer_lean)
    set(wheel tensorrt_lean_libs)
    target_compile_definitions(${target} PRIVATE TENSORACLE_TENSORRT_LEAN)
  else()
    set(name nvinfer)
    set(wheel tensorrt_libs)
  endif()
  set(library "${TENSORRT_LIBRARY}")
  if(NOT library)
    set(library "$ENV{TENSORRT_LIBRARY}")
  endif()
  if(NOT library)
    # A wheel has the library only under its versioned name.
    _tensoracle_site_folders(sites)
    find_library(TENSORACLE_${name}_LIBRARY NAMES "lib${name}.so.${major}" ${name} PATH_SUFFIXES ${wheel}
      HINTS "${TENSORRT_INCLUDE_DIR}/../lib" ${sites})
    set(library "${TENSORACLE_${name}_LIBRARY}")
  endif()
  if(NOT EXISTS "${library}")
    message(FATAL_ERROR "lib${name}.so.${major} was not found. Install its wheel, or set TENSORRT_LIBRARY to the file.")
  endif()

  find_package(Threads REQUIRED)
  target_link_libraries(${target} PRIVATE tensoracle::tensoracle "${library}" Threads::Threads ${CMAKE_DL_LIBS})
  # The run path suits a module that is installed in a top-level Python package.
  set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH "$ORIGIN/../tensoracle/core/lib" "$ORIGIN/../${wheel}")
endfunction()
