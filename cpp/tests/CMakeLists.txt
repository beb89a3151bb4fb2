file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(core_tests ${sources})
target_link_libraries(core_tests PRIVATE tensoracle_objects)
# Tests are compiled far more often than they are run.
target_compile_options(core_tests PRIVATE ${TENSORACLE_WARNINGS} -O0)
add_test(NAME core_tests COMMAND core_tests)
target_compile_definitions(core_tests PRIVATE TENSORACLE_REPOSITORY="${PROJECT_SOURCE_DIR}/..")
