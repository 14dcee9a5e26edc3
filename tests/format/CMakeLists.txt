foreach(name json object pickle)
  add_executable(format_test_${name} test_${name}.c fixture.c)
  target_link_libraries(format_test_${name} PRIVATE reshard PkgConfig::CMOCKA)
  add_test(NAME format_test_${name} COMMAND format_test_${name})
endforeach()

# The Python tests run these.
foreach(name rewrite text)
  add_executable(format_${name} ${name}.c)
  target_link_libraries(format_${name} PRIVATE reshard)
endforeach()
