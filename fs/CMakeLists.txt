include(GNUInstallDirs)
pkg_check_modules(FUSE REQUIRED IMPORTED_TARGET fuse3>=3.5)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_executable(ckptfs ${sources})
set_target_properties(ckptfs PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_libraries(ckptfs PRIVATE reshard PkgConfig::FUSE)
target_compile_definitions(
  ckptfs PRIVATE CKPTFS_VERSION="${PROJECT_VERSION}"
                 FUSE_USE_VERSION=$<IF:$<VERSION_LESS:${FUSE_VERSION},3.12>,35,312>)

# `mount -t fuse.ckptfs` needs nothing more: libfuse's mount.fuse3 looks for ckptfs on the system's PATH.
install(TARGETS ckptfs RUNTIME DESTINATION ${CMAKE_INSTALL_BINDIR})
