# What is installed beside the binary, and the Debian package that `cpack` makes of it all.
include(GNUInstallDirs)

find_program(SCDOC scdoc)
if(SCDOC)
  add_custom_command(
    OUTPUT ckptfs.1
    COMMAND ${SCDOC} < ${CMAKE_CURRENT_SOURCE_DIR}/ckptfs.1.scd > ckptfs.1
    DEPENDS ckptfs.1.scd)
  add_custom_target(manual DEPENDS ckptfs.1)
  add_dependencies(ckptfs manual)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/ckptfs.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
else()
  message(WARNING "scdoc was not found, so there will be no manual page")
endif()

install(FILES completion.bash RENAME ckptfs DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
install(FILES ../LICENSE RENAME copyright DESTINATION ${CMAKE_INSTALL_DOCDIR})
install(DIRECTORY ../docs/ DESTINATION ${CMAKE_INSTALL_DOCDIR})

set(CPACK_GENERATOR DEB)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The ckptfs project")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "file system that presents model checkpoints at any parallelism")
set(CPACK_PACKAGE_DESCRIPTION
    "ckptfs mounts a checkpoint that was saved at one parallel size and shows it
as a job of another size expects it, computing only what is read.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION utils)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS fuse3) # for fusermount3 and mount.fuse3, which no library names
include(CPack)
