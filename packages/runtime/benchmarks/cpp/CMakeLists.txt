cmake_minimum_required(VERSION 3.26...4.0)
project(startup LANGUAGES CXX)

find_package(tensoracle CONFIG REQUIRED)
add_executable(startup startup.cpp)
tensoracle_link_tensorrt(startup)
target_link_libraries(startup PRIVATE ${CMAKE_DL_LIBS})
