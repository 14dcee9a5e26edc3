foreach(name json object pickle)
  add_executable(format_test_${name} test_${name}.c fixture.c)
  target_link_libraries(format_test_${name} PRIVATE reshard PkgConfig::CMOCKA)
  add_test(NAME format_test_${name} COMMAND format_test_${name})
endforeach()

# The Python tests run this.
add_executable(format_rewrite rewrite.c)
target_link_libraries(format_rewrite PRIVATE reshard)
