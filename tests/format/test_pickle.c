/* Pickles that Python 3 does not write: Python 2's, damaged ones, hostile ones. */
#include "reshard/format/limits.h"
#include "reshard/format/pickle/pickle.h"
#include "reshard/format/text/json.h"
#include "tests/format/fixture.h"

#define PICKLE(opcodes) ((Buffer){.items = "\x80\x02" opcodes, .count = sizeof("\x80\x02" opcodes) - 1})
#define APPEND(buffer, bytes, times) append_times(buffer, bytes, sizeof(bytes) - 1, times)

static void append_times(Buffer *buffer, const char *bytes, size_t size, int times)
{
    while (times--)
        buffer_append(arena, buffer, bytes, size);
}

static Graph parse(Buffer pickle)
{
    return pickle_read(arena, pickle.items, pickle.count, "test.pkl");
}

static void parse_and_write(void *pickle)
{
    pickle_write(arena, parse(*(Buffer *)pickle));
}

static void write_root(void *root)
{
    pickle_write(arena, (Graph){.root = root});
}

static void python_2_is_understood(void **state)
{
    (void)state;
    const Object *dict = parse(PICKLE("ccollections\nOrderedDict\n]](U\1aI-5000000000\nea\x85R.")).root;
    assert_string_equal(json_write_compact(arena, dict), "{\"a\":-5000000000}");
    const Object *classic = parse(PICKLE("(cm\nOld\no}U\1xK\7sb.")).root;
    assert_true(object_is_instance(classic, "Old") && classic->is_new);
    assert_int_equal(object_get(classic, "x")->integer, 7);
}

static void equal_strings_are_written_alike_however_they_came(void **state)
{
    (void)state;
    Buffer shared = pickle_write(arena, parse(PICKLE("(\x8c\1aq\7h\7l."))).bytes;
    Buffer apart = pickle_write(arena, parse(PICKLE("(\x8c\1aX\1\0\0\0al."))).bytes;
    assert_int_equal(shared.count, apart.count);
    assert_memory_equal(shared.items, apart.items, shared.count);
}

static void a_repeated_key_of_any_kind_is_one_member(void **state)
{
    (void)state;
    const Buffer pickles[] = {
        PICKLE("}(C\1kK\1C\1kK\2u."),
        PICKLE("}(\x8c\1\xfdK\1\x8c\1\xfdK\2u."),
        PICKLE("}(cm\nf\nK\1cm\nf\nK\2u."),
        PICKLE("}(\x8a\tbigbigbigK\1\x8a\tbigbigbigK\2u."),
    };
    for (size_t i = 0; i < COUNT_OF(pickles); i++) {
        const Object *dict = parse(pickles[i]).root;
        assert_int_equal(dict->members.count, 1);
        assert_int_equal(dict->members.items[0].value->integer, 2);
    }
}

static void damage_is_named(void **state)
{
    (void)state;
    const struct {
        Buffer pickle;
        const char *expected;
    } cases[] = {
        {PICKLE("N"), "test.pkl is cut off"},
        {PICKLE("\x8e\xff\xff\xff\xff\xff\xff\xff\xff."), "test.pkl is cut off"},
        {PICKLE("."), "an operand is missing, at byte 3"},
        {PICKLE("N(\x85."), "an operand is missing"},
        {PICKLE("Nt."), "a mark is missing"},
        {PICKLE("h\0."), "a memo entry is missing"},
        {PICKLE("Nr\xff\xff\xff\xff."), "a memo index is out of range"},
        {PICKLE(")Na."), "holds none"},
        {PICKLE("}(Nu."), "a key has no value"},
        {PICKLE("NNR."), "not a tuple"},
        {PICKLE("]Nb."), "takes none"},
        {PICKLE("NN\x93."), "impossible name"},
        {PICKLE("NQ."), "outside the file"},
        {PICKLE("\x97."), "out-of-band"},
        {PICKLE("\xff."), "an opcode is unknown"},
        {{.items = "(l.", .count = 3}, "pickle_protocol=2"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_refuses(parse_and_write, &cases[i].pickle, cases[i].expected);
}

/* Tuples `depth` deep, each holding the next twice. */
static Buffer nested(int depth)
{
    Buffer pickle = {0};
    APPEND(&pickle, "\x80\x02N", 1);
    APPEND(&pickle, "2\x86", depth);
    APPEND(&pickle, ".", 1);
    return pickle;
}

static void nesting_is_cheap_up_to_its_limit(void **state)
{
    (void)state;
    Graph deepest = parse(nested(MAX_NESTING));
    Buffer written = pickle_write(arena, deepest).bytes;
    assert_true(object_equal(parse(written).root, deepest.root));
    Buffer deeper = nested(MAX_NESTING + 1);
    assert_refuses(parse_and_write, &deeper, "more than 20000 levels");
}

static void objects_are_counted(void **state)
{
    (void)state;
    Buffer pickle = {0};
    APPEND(&pickle, "\x80\x02N", 1);
    APPEND(&pickle, "20202020202020202020202020202020", MAX_OBJECTS / 16);
    assert_refuses(parse_and_write, &pickle, "pickled objects");
}

static void a_long_key_cannot_be_used_without_end(void **state)
{
    (void)state;
    Buffer pickle = {0};
    APPEND(&pickle, "\x80\x02X\0\0\1\0", 1);
    APPEND(&pickle, "k", 1 << 16);
    APPEND(&pickle, "q\0", 1);
    APPEND(&pickle, "}h\0Ns", 1000);
    assert_refuses(parse_and_write, &pickle, "keys and names");
}

static void cycles_through_a_tuple_are_bounded(void **state)
{
    (void)state;
    Object *tuple = object_container(arena, OBJECT_TUPLE);
    for (int i = 0; i < 2000; i++) {
        Object *list = object_container(arena, OBJECT_LIST);
        object_append(arena, list, tuple);
        object_append(arena, tuple, list);
    }
    assert_refuses(write_root, tuple, "too many cycles");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(python_2_is_understood),
        TEST(equal_strings_are_written_alike_however_they_came),
        TEST(a_repeated_key_of_any_kind_is_one_member),
        TEST(damage_is_named),
        TEST(nesting_is_cheap_up_to_its_limit),
        TEST(objects_are_counted),
        TEST(a_long_key_cannot_be_used_without_end),
        TEST(cycles_through_a_tuple_are_bounded),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
