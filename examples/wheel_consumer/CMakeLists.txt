cmake_minimum_required(VERSION 3.26...4.0)
project(cpp_mlp LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(tensoracle CONFIG REQUIRED)

nanobind_add_module(_native NB_SUPPRESS_WARNINGS NB_DOMAIN cpp_mlp module.cpp)
tensoracle_link_tensorrt(_native)
install(TARGETS _native LIBRARY DESTINATION cpp_mlp)
