pkg_check_modules(FUSE REQUIRED IMPORTED_TARGET fuse3>=3.5)

add_executable(mirror mirror.c)
set_target_properties(mirror PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(mirror PRIVATE PkgConfig::FUSE)
target_compile_definitions(mirror PRIVATE FUSE_USE_VERSION=$<IF:$<VERSION_LESS:${FUSE_VERSION},3.12>,35,312>)
