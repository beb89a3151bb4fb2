include(CMakePackageConfigHelpers)

# A wheel cannot hold a symbolic link, so only the file named by the SONAME is installed.
install(TARGETS tensoracle EXPORT tensoracle-targets LIBRARY DESTINATION lib NAMELINK_SKIP)
install(DIRECTORY include/ DESTINATION include)
install(EXPORT tensoracle-targets NAMESPACE tensoracle:: DESTINATION lib/cmake/tensoracle)

write_basic_package_version_file(tensoracle-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/tensoracle-config-version.cmake" DESTINATION lib/cmake/tensoracle)
install(DIRECTORY cmake/package/ DESTINATION lib/cmake/tensoracle)
