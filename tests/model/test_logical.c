/* Logical tensors against index arithmetic. Every element holds its own position in the whole tensor. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "reshard/tensor/cut.h"

static Arena *arena;
static uint64_t random_state;

static int setup(void **state)
{
    (void)state;
    random_state = 1;
    arena = arena_new();
    return arena == NULL;
}

static int teardown(void **state)
{
    (void)state;
    arena_free(arena);
    return 0;
}

static int64_t below(int64_t bound)
{
    random_state = random_state * 6364136223846793005 + 1442695040888963407;
    return (int64_t)(random_state >> 33) % bound;
}

static const Recipe *counting(int64_t first, int64_t count)
{
    int32_t *values = NEW_ARRAY(arena, int32_t, (size_t)count);
    for (int64_t i = 0; i < count; i++)
        values[i] = (int32_t)(first + i);
    return recipe_literal(arena, values, (size_t)count * sizeof *values);
}

/* As ZeRO holds a tensor: flat pieces of any length. Each lies in a larger buffer, so that none touch. */
static const Logical *flat_in_pieces(const Shape *shape, int64_t longest)
{
    VECTOR(const Recipe *) pieces = {0};
    for (int64_t done = 0, total = shape_elements(shape), size; done < total; done += size) {
        size = 1 + below(longest < total - done ? longest : total - done);
        PUSH(arena, pieces, recipe_slice(arena, counting(done - 3, size + 5), 12, (uint64_t)size * 4));
    }
    return logical_flat(arena, recipe_concat(arena, pieces.items, pieces.count), dtype_named("int32"), shape);
}

static Box random_box(const Shape *shape)
{
    Box box = {.shape = *shape};
    for (int64_t axis = 0; axis < shape->axes; axis++) {
        if (below(3) == 0)
            continue;
        box.start[axis] = below(shape->size[axis]);
        box.shape.size[axis] = 1 + below(shape->size[axis] - box.start[axis]);
    }
    return box;
}

/* The element at an index is expected to be `offset` plus the index times `stride`. */
static void assert_selects(const Logical *tensor, const Box *box, int64_t offset, const int64_t *stride)
{
    const Recipe *recipe = logical_select(arena, tensor, box);
    assert_int_equal(recipe_size(recipe), shape_elements(&box->shape) * 4);
    const int32_t *got = (const int32_t *)recipe_load(arena, recipe);
    for (int64_t i = 0; i < shape_elements(&box->shape); i++) {
        int64_t expected = offset;
        for (int64_t axis = box->shape.axes, rest = i; axis-- > 0; rest /= box->shape.size[axis])
            expected += (box->start[axis] + rest % box->shape.size[axis]) * stride[axis];
        assert_int_equal(got[i], expected);
    }
}

static void a_flat_source_whose_pieces_end_mid_row(void **state)
{
    (void)state;
    const Shape shape = {3, {5, 7, 11}};
    for (int round = 0; round < 300; round++) {
        Box box = random_box(&shape);
        assert_selects(flat_in_pieces(&shape, 1 + below(90)), &box, 0, (int64_t[]){77, 11, 1});
    }
}

/* Transposed, overlapping, broadcast and gappy views alike. */
static void a_stored_view_with_any_strides(void **state)
{
    (void)state;
    for (int round = 0; round < 500; round++) {
        Shape shape = {.axes = below(5)};
        int64_t stride[MAX_AXES] = {0};
        Tensor view = {dtype_named("int32"), &shape, stride, .offset = below(9)};
        int64_t last = view.offset;
        for (int64_t axis = 0; axis < shape.axes; axis++) {
            shape.size[axis] = 1 + below(5);
            stride[axis] = below(2) ? below(2) : below(26);
            last += (shape.size[axis] - 1) * stride[axis];
        }
        view.storage = object_storage(arena, view.dtype, counting(0, last + 1));
        Box box = random_box(&shape);
        assert_selects(logical_stored(arena, &view), &box, view.offset, stride);
    }
}

static void a_join_of_uneven_parts_on_any_axis(void **state)
{
    (void)state;
    const Shape shape = {3, {6, 5, 9}};
    for (int round = 0; round < 300; round++) {
        const Logical *whole = flat_in_pieces(&shape, 40);
        int64_t axis = below(3);
        VECTOR(const Logical *) parts = {0};
        for (int64_t start = 0, size; start < shape.size[axis]; start += size) {
            size = below(shape.size[axis] - start + 1);
            PUSH(arena, parts, logical_narrow(arena, whole, axis, start, size));
        }
        Box box = random_box(&shape);
        assert_selects(logical_join(arena, parts.items, parts.count, axis), &box, 0, (int64_t[]){45, 9, 1});
    }
}

static void assert_elements(const Logical *tensor, const int32_t *expected, size_t count)
{
    const Recipe *recipe = logical_bytes(arena, tensor);
    assert_int_equal(recipe_size(recipe), count * 4);
    assert_memory_equal(recipe_load(arena, recipe), expected, count * 4);
}

static const Logical *vector_of(int64_t first, int64_t count)
{
    return logical_flat(arena, counting(first, count), dtype_named("int32"), &(Shape){1, {count}});
}

static void unequal_sections_are_joined_and_cut_each_on_its_own(void **state)
{
    (void)state;
    const Cut cut = {.axis = 0, .sections = {2, 1, 1}, .section_count = 3};
    const Logical *pieces[] = {vector_of(0, 4), vector_of(10, 4), vector_of(20, 4)};
    assert_elements(cut_join(arena, &cut, pieces, 3, REPLICAS_CHECK, "qkv"),
                    (int32_t[]){0, 1, 10, 11, 20, 21, 2, 12, 22, 3, 13, 23}, 12);
    assert_elements(cut_piece(arena, &cut, vector_of(0, 16), 1, 2), (int32_t[]){4, 5, 6, 7, 10, 11, 14, 15},
                    8);
    assert_false(cut_divides(&cut, &(Shape){1, {12}}, 2));
}

static void a_resized_axis_is_padded_with_zeros(void **state)
{
    (void)state;
    const Cut cut = {.axis = 0, .sections = {1}, .section_count = 1, .resize = 9};
    assert_elements(cut_piece(arena, &cut, vector_of(1, 5), 1, 3), (int32_t[]){4, 5, 0}, 3);
    assert_elements(cut_piece(arena, &cut, vector_of(1, 5), 2, 3), (int32_t[]){0, 0, 0}, 3);
}

static void select_past_the_end(void *tensor)
{
    logical_select(arena, tensor, &(Box){{3}, {1, {3}}});
}

static void a_box_outside_the_tensor_is_refused(void **state)
{
    (void)state;
    Error error;
    assert_false(attempt(select_past_the_end, (void *)vector_of(0, 5), &error));
    assert_non_null(strstr(error.message, "outside"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_flat_source_whose_pieces_end_mid_row),
        cmocka_unit_test(a_stored_view_with_any_strides),
        cmocka_unit_test(a_join_of_uneven_parts_on_any_axis),
        cmocka_unit_test(unequal_sections_are_joined_and_cut_each_on_its_own),
        cmocka_unit_test(a_resized_axis_is_padded_with_zeros),
        cmocka_unit_test(a_box_outside_the_tensor_is_refused),
    };
    return cmocka_run_group_tests(tests, setup, teardown);
}
