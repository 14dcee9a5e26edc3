find_package(OpenSSL REQUIRED COMPONENTS Crypto)
find_package(ZLIB REQUIRED)
pkg_check_modules(CJSON REQUIRED IMPORTED_TARGET libcjson)
find_library(DEFLATE_LIBRARY deflate REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_library(reshard STATIC ${sources})
target_link_libraries(reshard PUBLIC $<TARGET_NAME_IF_EXISTS:kernels> PkgConfig::CJSON OpenSSL::Crypto ZLIB::ZLIB
                                     ${DEFLATE_LIBRARY} Threads::Threads m)
