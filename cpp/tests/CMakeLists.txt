add_library(test_harness OBJECT check.cpp)
target_link_libraries(test_harness PUBLIC tensoracle_objects)
target_include_directories(test_harness PUBLIC .)
# Tests are compiled far more often than they are run.
target_compile_options(test_harness PUBLIC ${TENSORACLE_WARNINGS} -O0)
target_compile_definitions(test_harness PUBLIC TENSORACLE_REPOSITORY="${PROJECT_SOURCE_DIR}/..")

function(tensoracle_tests name pattern)
  file(GLOB sources CONFIGURE_DEPENDS ${pattern})
  add_executable(${name} ${sources})
  target_link_libraries(${name} PRIVATE test_harness tensoracle_objects ${ARGN})
  set_target_properties(${name} PROPERTIES UNITY_BUILD ${TENSORACLE_UNITY} UNITY_BUILD_BATCH_SIZE 0)
  add_test(NAME ${name} COMMAND ${name})
endfunction()

# A program that is linked with it finds it when the library opens libcuda.so.1.
add_library(test_driver SHARED driver/test_driver.cpp)
target_include_directories(test_driver SYSTEM PRIVATE ${CUDA_INCLUDE_DIR})
target_compile_options(test_driver PRIVATE ${TENSORACLE_WARNINGS} -O0)
set_target_properties(test_driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default)

tensoracle_tests(core_tests *_test.cpp)
tensoracle_tests(execution_tests execution/*.cpp test_driver)

# It sees the frozen headers alone, so it is linked with the library's file and not with its target.
add_executable(abi_1_program abi_1/program.c)
target_include_directories(abi_1_program PRIVATE abi_1)
target_compile_options(abi_1_program PRIVATE ${TENSORACLE_WARNINGS})
target_link_libraries(abi_1_program PRIVATE $<TARGET_FILE:tensoracle> test_driver)
set_target_properties(abi_1_program PROPERTIES BUILD_RPATH $<TARGET_FILE_DIR:tensoracle>)
add_dependencies(abi_1_program tensoracle)
add_test(NAME abi_1_program COMMAND abi_1_program)
