/* Recipes and the cache together. Each restart is a new mount, with new recipes. */
#include <stdlib.h>
#include <string.h>

#include "tests/recipe/fixture.h"

enum { SIZE = 6 * MIB };

static const Recipe *as_bf16(const Recipe *recipe)
{
    return recipe_cached(arena, recipe_cast(arena, recipe, FLOAT16, BFLOAT16));
}

static void *read_whole(void *recipe)
{
    Error failure;
    char *out = malloc(SIZE);
    try_read(recipe, 0, SIZE, out, &failure);
    free(out);
    return NULL;
}

static void many_readers_and_the_store_compute_a_recipe_once(void **state)
{
    (void)state;
    restart((RuntimeOptions){.cache = CACHE_AUTO});
    run_threads(16, read_whole, (void *)as_bf16(file_of("a", random_bytes(SIZE), SIZE)));
    runtime_flush(runtime);
    assert_int_equal(stats.bytes_computed, SIZE);
    assert_true(runtime_cache_bytes(runtime) > SIZE);
}

static void the_same_weights_in_another_layout_share_an_entry(void **state)
{
    (void)state;
    const char *bytes = random_bytes(SIZE);
    const char *expected = recipe_load(arena, as_bf16(file_of("whole", bytes, SIZE)));
    restart((RuntimeOptions){.cache = CACHE_AUTO});
    assert_reads(as_bf16(open_file("whole")), 0, SIZE, expected);
    runtime_flush(runtime);
    uint64_t before = runtime_cache_bytes(runtime);

    const Recipe *halves[] = {file_of("first", bytes, MIB), file_of("second", bytes + MIB, SIZE - MIB)};
    assert_reads(as_bf16(recipe_concat(arena, halves, 2)), 0, SIZE, expected);
    restart((RuntimeOptions){.cache = CACHE_AUTO});
    assert_reads(as_bf16(recipe_concat(arena, halves, 2)), 0, SIZE, expected);
    assert_int_equal(stats.source_bytes_read, 0);
    assert_in_range(runtime_cache_bytes(runtime), before, before + KIB);
}

/* It is larger than the ring, so the store finds some extents and computes the rest. */
static void a_transposed_recipe_is_right_from_whichever_extent_a_band_begins(void **state)
{
    (void)state;
    enum { ROWS = 4999, COLUMNS = 4001, BYTES = 2 * ROWS * COLUMNS, PART = 300 * KIB };
    const char *bytes = random_bytes(BYTES);
    write_file("a", bytes, BYTES);
    char *expected = arena_alloc(arena, BYTES, 1);
    for (size_t row = 0; row < ROWS; row++)
        for (size_t column = 0; column < COLUMNS; column++)
            memcpy(expected + 2 * (column * ROWS + row), bytes + 2 * (row * COLUMNS + column), 2);

    for (int mount = 0; mount < 2; mount++) {
        restart((RuntimeOptions){.cache = CACHE_AUTO});
        const Recipe *unit =
            recipe_cached(arena, recipe_transpose(arena, open_file("a"), 1, ROWS, COLUMNS, 2));
        for (size_t end = BYTES, size; end; end -= size) {
            size = end < PART ? end : PART;
            assert_reads(unit, end - size, size, expected + end - size);
        }
        runtime_flush(runtime);
    }
    assert_int_equal(stats.bytes_computed, 0);
}

/* The recipes differ in one parameter each, and many in nothing else, not even their size. */
static void every_parameter_is_part_of_the_key(void **state)
{
    (void)state;
    enum { SMALL = 16 * KIB };
    const Recipe *file = file_of("a", random_bytes(SMALL), SMALL);
    const Recipe *pair[] = {file, file_of("b", random_bytes(SMALL), SMALL)};
    const Recipe *cast = recipe_cast(arena, file, FLOAT16, BFLOAT16);
    const Recipe *recipes[] = {
        cast,
        recipe_cast(arena, file, BFLOAT16, FLOAT16),
        recipe_slice(arena, cast, 0, 4 * KIB),
        recipe_slice(arena, cast, 1, 4 * KIB - 1),
        recipe_slice(arena, cast, 0, 4 * KIB - 1),
        recipe_rows(arena, &(RowPart){cast, 0, 8, 4}, 1, KIB),
        recipe_rows(arena, &(RowPart){cast, 4, 8, 4}, 1, KIB),
        recipe_transpose(arena, file, 1, 64, 128, 2),
        recipe_transpose(arena, file, 1, 128, 64, 2),
        recipe_combine(arena, COMBINE_SUM, pair, 2, FLOAT16, "w"),
        recipe_combine(arena, COMBINE_SUM, pair, 2, BFLOAT16, "w"),
        recipe_combine(arena, COMBINE_MEAN, pair, 2, FLOAT16, "w"),
        recipe_quantize_groups(arena, file, FLOAT16, 4, 8, "w").values,
        recipe_quantize_groups(arena, file, BFLOAT16, 4, 8, "w").values,
        recipe_quantize_groups(arena, file, FLOAT16, 1024, 8, "w").values,
        recipe_quantize_groups(arena, file, FLOAT16, 4, 7, "w").values,
        recipe_quantize_rows(arena, file, FLOAT16, 4, 8, "w").values,
    };
    for (int mount = 0; mount < 2; mount++) {
        restart((RuntimeOptions){.cache = CACHE_AUTO});
        for (size_t i = 0; i < COUNT_OF(recipes); i++) {
            size_t size = recipe_size(recipes[i]);
            const char *expected = recipe_load(arena, recipes[i]);
            assert_reads(recipe_cached(arena, recipes[i]), 0, size, expected);
            assert_reads(recipe_crc(arena, recipes[i]), 0, 4, &(uint32_t){crc_of(expected, size)});
            runtime_flush(runtime);
        }
        assert_int_equal(stats.cache_hits, mount * 2 * COUNT_OF(recipes));
    }
}

static void warming_stores_more_recipes_than_the_queue_holds(void **state)
{
    (void)state;
    enum { UNITS = 20000 };
    const Recipe *file = file_of("a", random_bytes(4 * UNITS), 4 * UNITS);
    const Recipe **units = NEW_ARRAY(arena, const Recipe *, UNITS);
    for (int mount = 0; mount < 2; mount++) {
        restart((RuntimeOptions){.cache = CACHE_AUTO, .warming = true});
        for (size_t i = 0; i < UNITS; i++)
            units[i] = as_bf16(recipe_slice(arena, file, 4 * i, 4));
        assert_true(
            try_read(recipe_concat(arena, units, UNITS), 0, 4 * UNITS, arena_alloc(arena, UNITS, 4), &error));
    }
    assert_int_equal(stats.cache_misses, 0);
    assert_int_equal(stats.bytes_computed, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(many_readers_and_the_store_compute_a_recipe_once),
        FIXTURE_TEST(the_same_weights_in_another_layout_share_an_entry),
        FIXTURE_TEST(a_transposed_recipe_is_right_from_whichever_extent_a_band_begins),
        FIXTURE_TEST(every_parameter_is_part_of_the_key),
        FIXTURE_TEST(warming_stores_more_recipes_than_the_queue_holds),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
