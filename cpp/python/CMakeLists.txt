find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN tensoracle ${sources})
target_link_libraries(_native PRIVATE tensoracle)
target_compile_options(_native PRIVATE ${TENSORACLE_WARNINGS})
set_target_properties(_native PROPERTIES UNITY_BUILD ${TENSORACLE_UNITY} UNITY_BUILD_BATCH_SIZE 0
  INSTALL_RPATH "$ORIGIN/lib")
install(TARGETS _native LIBRARY DESTINATION .)
