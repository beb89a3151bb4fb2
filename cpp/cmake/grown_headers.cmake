# Builds `target` as a later version would be: with fields added to every C struct that can grow. The program in
# tests/abi_1 must work with it all the same.
function(tensoracle_grow_structs target)
  file(GLOB headers CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/include/tensoracle/c/*.h")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${headers})
  foreach(header ${headers})
    file(READ "${header}" text)
    string(REGEX REPLACE "({\n  size_t struct_size;[^}]*)}" "\\1  int64_t grown[3];\n}" text "${text}")
    get_filename_component(name "${header}" NAME)
    file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/grown/tensoracle/c/${name}" CONTENT "${text}" @ONLY)
  endforeach()
  target_include_directories(${target} BEFORE PUBLIC "${PROJECT_BINARY_DIR}/grown")
  target_compile_options(${target} PUBLIC -Wno-missing-field-initializers)
endfunction()
