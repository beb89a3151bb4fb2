include("${CMAKE_CURRENT_LIST_DIR}/tensoracle-targets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/tensoracle-tensorrt.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/tensoracle-cubin-plugin.cmake")
