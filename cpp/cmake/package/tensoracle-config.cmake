include("${CMAKE_CURRENT_LIST_DIR}/tensoracle-targets.cmake")
