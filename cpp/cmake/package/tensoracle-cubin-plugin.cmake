# tensoracle_add_cubin_plugin(TARGET <name> SOURCES <file>... BUNDLE_ROOT <folder> [KERNELS <kernels.toml>])
#
# Adds a shared library that embeds a bundle. With KERNELS, the bundle is brought up to date at each build, which
# needs tensoracle-producer. Without it, BUNDLE_ROOT must hold a bundle already. See docs/plugins.md.
function(tensoracle_add_cubin_plugin)
  cmake_parse_arguments(PARSE_ARGV 0 ARG "" "TARGET;BUNDLE_ROOT;KERNELS" "SOURCES")
  if(ARG_UNPARSED_ARGUMENTS OR NOT ARG_TARGET OR NOT ARG_SOURCES OR NOT ARG_BUNDLE_ROOT)
    message(FATAL_ERROR "usage: tensoracle_add_cubin_plugin(TARGET <name> SOURCES <file>... BUNDLE_ROOT <folder> "
      "[KERNELS <kernels.toml>])")
  endif()
  get_filename_component(root "${ARG_BUNDLE_ROOT}" ABSOLUTE)
  if(NOT ARG_KERNELS AND NOT EXISTS "${root}/bundle.cpp")
    message(FATAL_ERROR "${root} has no bundle.cpp. Run `tensoracle-producer build` first, or pass KERNELS.")
  endif()

  add_library(${ARG_TARGET} SHARED ${ARG_SOURCES} "${root}/bundle.cpp")
  _tensoracle_add_tensorrt_headers(${ARG_TARGET})
  target_link_libraries(${ARG_TARGET} PRIVATE tensoracle::tensoracle)
  target_link_options(${ARG_TARGET} PRIVATE "LINKER:--no-undefined")
  # The run path suits a library that is installed in a top-level Python package.
  set_target_properties(${ARG_TARGET} PROPERTIES
    CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON INSTALL_RPATH "$ORIGIN/../tensoracle/core/lib")

  if(ARG_KERNELS)
    find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
    get_filename_component(kernels "${ARG_KERNELS}" ABSOLUTE)
    # It always runs: only the producer knows the headers, and it leaves unchanged files alone.
    add_custom_target(${ARG_TARGET}_bundle
      COMMAND "${Python_EXECUTABLE}" -m tensoracle.producer build "${kernels}" --output "${root}"
      BYPRODUCTS "${root}/bundle.cpp" "${root}/bundle.json" VERBATIM)
    add_dependencies(${ARG_TARGET} ${ARG_TARGET}_bundle)
  endif()
endfunction()
