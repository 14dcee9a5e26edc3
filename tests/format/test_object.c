#include "reshard/format/text/json.h"
#include "tests/format/fixture.h"

static Object *zeros(const DType *dtype, int64_t rows, int64_t columns)
{
    Object *storage =
        object_storage(arena, dtype, recipe_zeros(arena, (uint64_t)(rows * columns * dtype->size)));
    return object_tensor(arena, storage, &(Shape){2, {rows, columns}});
}

static Object *parameter(Object *tensor)
{
    Object *arguments = object_container(arena, OBJECT_TUPLE);
    object_append(arena, arguments, tensor);
    object_append(arena, arguments, object_bool(arena, true));
    object_append(arena, arguments, object_ordered_dict(arena));
    return object_call(arena, object_global(arena, "torch._utils", "_rebuild_parameter"), arguments);
}

static void members_keep_their_order_through_edits(void **state)
{
    (void)state;
    for (int count = 3; count <= 300; count *= 10) { /* searched, then indexed */
        Object *dict = object_ordered_dict(arena);
        for (int i = 0; i < count; i++)
            object_set(arena, dict, arena_printf(arena, "%d", i), object_int(arena, i));
        object_put(arena, dict, object_int(arena, 1), json("\"by number\""));
        object_remove(arena, dict, "0");
        object_set(arena, dict, "1", json("-1"));
        object_set(arena, dict, "0", json("-2"));

        assert_int_equal(dict->members.count, count + 1);
        assert_int_equal(dict->members.items[0].value->integer, -1);
        assert_ptr_equal(dict->members.items[count].value, object_get(dict, "0"));
        for (int i = 2; i < count; i++)
            assert_int_equal(object_get(dict, arena_printf(arena, "%d", i))->integer, i);
        assert_string_equal(object_text(object_at(dict, 1)), "by number");
        object_clear(dict);
        assert_null(object_get(dict, "1"));
        assert_true(object_is_mapping(dict));
    }
}

static void paths_lead_through_attributes_and_items(void **state)
{
    (void)state;
    Object *root = json("{\"groups\": [{\"lr\": 0.5}]}");
    Object *args = object_namespace(arena);
    object_set(arena, args, "hidden", json("48"));
    object_set(arena, root, "args", args);
    assert_false(object_is_mapping(args));
    assert_int_equal(object_path(root, "args.hidden")->integer, 48);
    assert_true(object_path(root, "groups.0.lr")->real == 0.5);
    static const char *const absent[] = {"groups.1", "groups.-1", "groups..", "args.hidden.0",
                                         "args.hidden.x"};
    for (size_t i = 0; i < COUNT_OF(absent); i++)
        assert_null(object_path(root, absent[i]));
    object_remove(arena, args, "hidden");
    assert_null(object_path(root, "args.hidden"));
}

static void equality_goes_by_value(void **state)
{
    (void)state;
    assert_true(object_equal(json("{\"a\": 1, \"b\": [NaN]}"), json("{\"b\": [NaN], \"a\": 1.0}")));
    assert_true(object_equal(zeros(FLOAT16, 2, 3), zeros(FLOAT16, 2, 3)));
    assert_false(object_equal(zeros(FLOAT16, 2, 3), zeros(FLOAT16, 3, 2)));
    assert_false(object_equal(zeros(FLOAT16, 2, 3), zeros(BFLOAT16, 2, 3)));
    static const char *const different[] = {
        "null",
        "0",
        "9007199254740993",
        "9007199254740992.0",
        "\"0\"",
        "[]",
        "{}",
        "[0]",
        "[[0]]",
        "[[1]]",
        "{\"a\": 0}",
        "{\"b\": 0}",
        "{\"a\": null}",
        "{\"a\": 0, \"b\": 0}",
    };
    for (size_t i = 0; i < COUNT_OF(different); i++)
        for (size_t j = 0; j < COUNT_OF(different); j++)
            assert_int_equal(object_equal(json(different[i]), json(different[j])), i == j);
}

static void clones_keep_sharing_and_take_substitutes(void **state)
{
    (void)state;
    Object *root = json("{\"list\": [1], \"old\": {}}");
    Object *tensor = zeros(FLOAT32, 1, 1);
    object_set(arena, root, "again", object_get(root, "list"));
    object_set(arena, root, "self", root);
    object_put(arena, root, tensor, json("7"));
    Map copies = {0};
    map_set_at(arena, &copies, object_get(root, "old"), json("\"new\""));

    Object *clone = object_clone(arena, root, &copies);
    object_append(arena, object_get(clone, "list"), json("2"));
    assert_string_equal(json_write_compact(arena, object_get(clone, "again")), "[1,2]");
    assert_string_equal(json_write_compact(arena, object_get(root, "again")), "[1]");
    assert_ptr_equal(object_get(clone, "self"), clone);
    assert_string_equal(object_text(object_get(clone, "old")), "new");
    const Object *copy = map_get_at(&copies, tensor);
    assert_int_equal(object_find(clone, copy)->integer, 7);
    assert_ptr_not_equal(copy->tensor, tensor->tensor);
    assert_ptr_equal(copy->tensor->storage, tensor->tensor->storage);
}

static Object *detached_weights(Interner *interner, int64_t rows)
{
    Object *weights = object_container(arena, OBJECT_DICT);
    object_set(arena, weights, "weight", zeros(FLOAT32, rows, 3));
    return object_detach(arena, weights, interner);
}

static void detached_graphs_share_equal_names_and_shapes(void **state)
{
    (void)state;
    Interner interner = {.scratch = arena_child(arena)};
    const Member *first = detached_weights(&interner, 2)->members.items;
    const Member *same = detached_weights(&interner, 2)->members.items;
    const Member *taller = detached_weights(&interner, 5)->members.items;
    arena_clear(interner.scratch);
    assert_ptr_equal(first->key, same->key);
    assert_ptr_equal(first->value->tensor->shape, same->value->tensor->shape);
    assert_ptr_not_equal(first->value->tensor->storage, same->value->tensor->storage);
    assert_int_equal(taller->value->tensor->shape->size[0], 5);

    /* Refilling one tensor must leave the others' shape and strides alone. */
    object_refill(arena, same->value, taller->value->tensor->storage, &(Shape){2, {3, 5}});
    assert_int_equal(first->value->tensor->shape->size[0], 2);
    assert_int_equal(first->value->tensor->stride[0], 3);
}

static bool note_tensor(void *paths, Object *object, const char *path)
{
    if (object->kind == OBJECT_TENSOR)
        buffer_printf(arena, paths, "%s ", path);
    return strcmp(path, "skipped") != 0;
}

static void walks_name_each_object_once(void **state)
{
    (void)state;
    Object *root = json("{\"state\": {}, \"list\": [0], \"skipped\": []}");
    Object *tensor = zeros(FLOAT32, 1, 1);
    object_put(arena, object_get(root, "state"), json("3"), parameter(tensor));
    object_append(arena, object_get(root, "list"), zeros(FLOAT32, 1, 1));
    object_append(arena, object_get(root, "list"), tensor);
    object_append(arena, object_get(root, "skipped"), zeros(FLOAT32, 1, 1));
    Buffer paths = {0};
    object_walk(arena, root, note_tensor, &paths);
    assert_string_equal(paths.items, "state.3 list.1 ");
}

static bool count_visit(void *count, Object *object, const char *path)
{
    (void)object;
    (void)path;
    ++*(int *)count;
    return true;
}

static void depth_and_sharing_are_no_danger(void **state)
{
    (void)state;
    enum { LEVELS = 100000 };
    Object *bomb = doubling(LEVELS, json("1"));
    int visits = 0;
    object_walk(arena, bomb, count_visit, &visits);
    assert_int_equal(visits, LEVELS + 1);
    assert_true(object_equal(bomb, object_clone(arena, bomb, NULL)));
    assert_false(object_equal(bomb, doubling(LEVELS, json("2"))));
}

static void refilling_with_integers_ends_gradients(void **state)
{
    (void)state;
    Object *wrapped = parameter(zeros(FLOAT32, 2, 2));
    Tensor *tensor = object_as_tensor(wrapped);
    tensor->requires_grad = true;
    object_refill(arena, wrapped, zeros(FLOAT16, 3, 4)->tensor->storage, &(Shape){2, {3, 4}});
    assert_ptr_equal(tensor->dtype, FLOAT16);
    assert_int_equal(tensor->stride[0], 4);
    assert_true(tensor->requires_grad && object_at(wrapped->arguments, 1)->integer);
    object_refill(arena, wrapped, zeros(INT8, 3, 4)->tensor->storage, &(Shape){2, {3, 4}});
    assert_false(tensor->requires_grad || object_at(wrapped->arguments, 1)->integer);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(members_keep_their_order_through_edits),
        TEST(paths_lead_through_attributes_and_items),
        TEST(equality_goes_by_value),
        TEST(clones_keep_sharing_and_take_substitutes),
        TEST(detached_graphs_share_equal_names_and_shapes),
        TEST(walks_name_each_object_once),
        TEST(depth_and_sharing_are_no_danger),
        TEST(refilling_with_integers_ends_gradients),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
