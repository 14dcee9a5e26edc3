#include "reshard/format/limits.h"
#include "reshard/format/text/json.h"
#include "tests/format/fixture.h"

static void read_text(void *text)
{
    json(text);
}

static void write_object(void *object)
{
    json_write(arena, object);
}

static void numbers_are_written_as_they_came(void **state)
{
    (void)state;
    static const char numbers[] =
        "[0,1,1.0,-0.0,1e-05,0.1,0.30000000000000004,10000.0,1e+30,9007199254740993,-9223372036854775808,"
        "9223372036854775808,-9223372036854775809,1000000000000000019884624838656,-4722366482869645213696,"
        "NaN,Infinity,-Infinity]";
    assert_string_equal(json_write_compact(arena, json(numbers)), numbers);
    assert_int_equal(json("1")->kind, OBJECT_INT);
    assert_int_equal(json("1.0")->kind, OBJECT_FLOAT);
    assert_memory_equal(json("18446744073709551616")->bytes, "\0\0\0\0\0\0\0\0\1", 10);
}

static void output_is_indented_like_pythons(void **state)
{
    (void)state;
    assert_string_equal(json_write(arena, json("\xef\xbb\xbf{\"a\":[true,null],\r\n\"b\":{},\"c\":[]}")),
                        "{\n  \"a\": [\n    true,\n    null\n  ],\n  \"b\": {},\n  \"c\": []\n}\n");
}

static void any_string_becomes_harmless_utf8(void **state)
{
    (void)state;
    assert_string_equal(json_write_compact(arena, object_string(arena, "\"\\\n\x1b\xc2\x9b\xc3\xa9\xff")),
                        "\"\\\"\\\\\\n\\u001b\\u009b\xc3\xa9\xef\xbf\xbd\"");
    assert_string_equal(object_text(json("\"1 \\\"NaN\\\" \\ud83d\\ude00\\\\\"")),
                        "1 \"NaN\" \xf0\x9f\x98\x80\\");
}

static void values_know_their_lines(void **state)
{
    (void)state;
    static const char text[] = "{\"a\": 1,\n \"b\": [\n  \"x\",\n\n  2.5]}";
    Object *root = json_read(arena, text, strlen(text), "test.json");
    assert_int_equal(object_path(root, "a")->line, 1);
    assert_int_equal(object_path(root, "b")->line, 2);
    assert_int_equal(object_path(root, "b.0")->line, 3);
    assert_int_equal(object_path(root, "b.1")->line, 5);
}

static void mistakes_are_located(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"", "test.json:1:1: not valid JSON: it ends too early"},
        {"[1,\n 2,]", "test.json:2:3:"},
        {"{\n  // note\n}", "test.json:2:3:"},
        {"{'a': 1}", "test.json:1:2:"},
        {"[01]", "test.json:1:3:"},
        {"[1-2]", "test.json:1:3:"},
        {"[1.]", "test.json:1:3:"},
        {"{} {}", "test.json:1:4:"},
        {"[\"a", "never closed"},
        {"\"a\\u0000b\"", "holds a NUL"},
        {"\"\\uZZZZ\"", "four hexadecimal digits"},
        {"\xff\xfe{", "UTF-16"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_refuses(read_text, cases[i][0], cases[i][1]);
}

static void limits_hold(void **state)
{
    (void)state;
    char text[1000] = {0};
    assert_refuses(read_text, memset(text, '[', MAX_JSON_NESTING + 1), "nested too deeply");
    assert_refuses(read_text, memset(text, '7', MAX_JSON_DIGITS + 1), "too many digits");

    Object *cycle = json("[]");
    object_append(arena, cycle, cycle);
    assert_refuses(write_object, cycle, "contains itself");
    assert_refuses(write_object, doubling(150, json("1")), "longer than the limit");
    assert_refuses(write_object, object_namespace(arena), "JSON cannot hold");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(numbers_are_written_as_they_came),
        TEST(output_is_indented_like_pythons),
        TEST(any_string_becomes_harmless_utf8),
        TEST(values_know_their_lines),
        TEST(mistakes_are_located),
        TEST(limits_hold),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
