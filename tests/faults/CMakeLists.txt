set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS inject.c)
file(STRINGS inject.c wrapped REGEX "^(ALLOCATOR|CALL)\\(")
list(TRANSFORM wrapped REPLACE "^[A-Z]+\\(([A-Za-z0-9_]+),.*" "LINKER:--wrap=\\1")

add_executable(faults_test_nth test_nth.c inject.c view_digest.c)
target_compile_definitions(faults_test_nth PRIVATE SAMPLE="${PROJECT_SOURCE_DIR}/tests/sample/gpt/global_step100")
target_link_libraries(faults_test_nth PRIVATE reshard PkgConfig::CMOCKA)
target_link_options(faults_test_nth PRIVATE ${wrapped})
add_test(NAME faults_test_nth COMMAND faults_test_nth)
