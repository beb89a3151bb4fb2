cmake_minimum_required(VERSION 3.26...4.0)
project(consumer LANGUAGES C CXX)

find_package(tensoracle 0.1 CONFIG REQUIRED)

foreach(language c cpp)
  add_executable(consumer_${language} consumer.${language})
  target_link_libraries(consumer_${language} PRIVATE tensoracle::tensoracle)
  target_compile_options(consumer_${language} PRIVATE -Wall -Wextra -Wshadow -pedantic-errors -Werror)
  # An imported target's headers would otherwise be spared the warnings.
  set_target_properties(consumer_${language} PROPERTIES NO_SYSTEM_FROM_IMPORTED ON C_STANDARD 99 C_EXTENSIONS OFF)
endforeach()
# The package itself must raise this to C++17.
set_target_properties(consumer_cpp PROPERTIES CXX_STANDARD 11)
