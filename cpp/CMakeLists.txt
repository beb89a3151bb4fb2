cmake_minimum_required(VERSION 3.26...4.0)
project(tensoracle VERSION 0.1.0 LANGUAGES C CXX)

option(TENSORACLE_TESTS "Build the C and C++ tests" OFF)
option(TENSORACLE_WERROR "Treat warnings as errors" OFF)
option(TENSORACLE_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(TENSORACLE_FUZZ "Build the libFuzzer targets (needs clang)" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# -O3 doubles the time spent compiling the JSON code and gains nothing. Vector kernels ask for it themselves.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
include(cmake/wheel_headers.cmake)
tensoracle_wheel_headers(JSON_INCLUDE_DIR nlohmann-json include/nlohmann/json.hpp)
tensoracle_wheel_headers(CUDA_INCLUDE_DIR nvidia-cuda-runtime include/cuda.h)

set(TENSORACLE_WARNINGS -Wall -Wextra -Wpedantic -Wshadow $<$<BOOL:${TENSORACLE_WERROR}>:-Werror>)
if(TENSORACLE_SANITIZE OR TENSORACLE_FUZZ)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -g1)
  add_link_options(-fsanitize=address,undefined)
endif()
if(TENSORACLE_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

# The tests link these objects directly, to reach what the shared library hides.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
add_library(tensoracle_objects OBJECT ${sources})
target_include_directories(tensoracle_objects PUBLIC include src)
target_include_directories(tensoracle_objects SYSTEM PUBLIC ${JSON_INCLUDE_DIR} ${CUDA_INCLUDE_DIR})
target_compile_definitions(tensoracle_objects PRIVATE TENSORACLE_VERSION_TEXT="${PROJECT_VERSION}")
target_compile_options(tensoracle_objects PRIVATE ${TENSORACLE_WARNINGS})
target_link_libraries(tensoracle_objects PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
# A fused multiply-add would move an element that lies on its tolerance to the other side.
set_source_files_properties(src/compare/kernels.cpp src/compare/scanner.cpp src/compare/widen.cpp
  src/compare/operand.cpp PROPERTIES COMPILE_OPTIONS "-ffp-contract=off;$<$<CONFIG:Release>:-O3>")

add_library(tensoracle SHARED)
add_library(tensoracle::tensoracle ALIAS tensoracle)
target_link_libraries(tensoracle PRIVATE tensoracle_objects)
target_include_directories(tensoracle INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_compile_features(tensoracle INTERFACE cxx_std_17)
target_link_options(tensoracle PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/cmake/exports.map")
set_target_properties(tensoracle PROPERTIES SOVERSION 1)
include(cmake/install.cmake)

if(SKBUILD)
  add_subdirectory(python)
endif()
if(TENSORACLE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(TENSORACLE_FUZZ)
  add_subdirectory(fuzz)
endif()
