find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(ZLIB REQUIRED)
pkg_check_modules(CJSON REQUIRED IMPORTED_TARGET libcjson)
pkg_check_modules(YAML REQUIRED IMPORTED_TARGET yaml-0.1)
find_library(DEFLATE_LIBRARY deflate REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
file(GLOB rules CONFIGURE_DEPENDS family/rules/*.json)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded_rules.c)
add_custom_command(
  OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DFOLDER=${CMAKE_CURRENT_SOURCE_DIR}/family/rules -DOUTPUT=${embedded} -P
          ${CMAKE_CURRENT_SOURCE_DIR}/family/embed.cmake
  DEPENDS ${rules} family/embed.cmake)

add_library(reshard STATIC ${sources} ${embedded})
target_link_libraries(reshard PUBLIC $<TARGET_NAME_IF_EXISTS:kernels> PkgConfig::CJSON OpenSSL::Crypto ZLIB::ZLIB
                                     ${DEFLATE_LIBRARY} PkgConfig::YAML Threads::Threads m)
