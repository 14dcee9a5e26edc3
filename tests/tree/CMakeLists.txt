add_executable(tree_test_memo test_memo.c)
target_link_libraries(tree_test_memo PRIVATE reshard PkgConfig::CMOCKA)
target_link_options(tree_test_memo PRIVATE LINKER:--wrap=clock_gettime)
add_test(NAME tree_test_memo COMMAND tree_test_memo)

add_library(haste MODULE haste.c)
set_target_properties(haste PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
