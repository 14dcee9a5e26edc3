find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(ZLIB REQUIRED)
pkg_check_modules(CJSON REQUIRED IMPORTED_TARGET libcjson)
pkg_check_modules(YAML REQUIRED IMPORTED_TARGET yaml-0.1)
pkg_check_modules(PROTOBUF_C REQUIRED IMPORTED_TARGET libprotobuf-c)
find_program(PROTOC_C protoc-c REQUIRED)
find_library(DEFLATE_LIBRARY deflate REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
file(GLOB rules CONFIGURE_DEPENDS rules/*/*.json)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded_rules.c)
add_custom_command(
  OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DFOLDER=${CMAKE_CURRENT_SOURCE_DIR}/rules -DOUTPUT=${embedded} -P
          ${CMAKE_CURRENT_SOURCE_DIR}/rules/embed.cmake
  DEPENDS ${rules} rules/embed.cmake)

set(proto ${CMAKE_CURRENT_SOURCE_DIR}/layout/gguf/pieces.proto)
add_custom_command(
  OUTPUT pieces.pb-c.c pieces.pb-c.h
  COMMAND ${PROTOC_C} --c_out=. -I${CMAKE_CURRENT_SOURCE_DIR}/layout/gguf ${proto}
  DEPENDS ${proto})

add_library(reshard STATIC ${sources} ${embedded} pieces.pb-c.c)
target_include_directories(reshard PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(reshard PUBLIC $<TARGET_NAME_IF_EXISTS:kernels> PkgConfig::CJSON OpenSSL::Crypto ZLIB::ZLIB
                                     ${DEFLATE_LIBRARY} PkgConfig::YAML PkgConfig::PROTOBUF_C Threads::Threads m)
