/* Random recipe trees against a model that makes every node's bytes whole, in the plainest way. For
 * arithmetic the model calls a kernel once on all of the data; the kernels have their own judges. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "kernels/kernels.h"
#include "reshard/recipe/audit.h"
#include "tests/recipe/fixture.h"

enum { FILES = 3, FILE_SIZE = 3 * MIB };

typedef struct {
    const Recipe *recipe;
    char *bytes;
} Tree;

static Tree files[FILES];
static KernelDevice *cpu;
static Arena *trees;

static const DType *const float_types[] = {
    [KERNEL_FP32] = FLOAT32, [KERNEL_FP16] = FLOAT16, [KERNEL_BF16] = BFLOAT16};

static Tree random_tree(size_t size, int depth);

static Tree blank(size_t size)
{
    return (Tree){NULL, arena_alloc(trees, size, 1)};
}

/* From 1 to `most`, with every order of magnitude equally likely. */
static size_t random_size(size_t most)
{
    size_t bound = (size_t)2 << random_below(64 - __builtin_clzl(most));
    return 1 + random_below(MIN(bound, most));
}

static Tree make_leaf(size_t size)
{
    Tree file = files[random_below(FILES)];
    size_t offset = random_below(FILE_SIZE - size + 1);
    Tree tree = {recipe_slice(trees, file.recipe, offset, size), file.bytes + offset};
    uint64_t form = random_below(16);
    if (form == 0)
        return (Tree){recipe_zeros(trees, size), blank(size).bytes};
    if (form == 1)
        tree.recipe = recipe_literal(trees, tree.bytes, size);
    if (form == 2 && size < 300 * KIB)
        tree.recipe = recipe_inflate(trees, deflated(tree.bytes, size), size, 0, "packed");
    if (random_below(2))
        tree.recipe = recipe_record(trees, tree.recipe, crc_of(tree.bytes, size), "record", "shard.pt");
    return tree;
}

/* The other makers return a tree of about `size` bytes, and at least that. */

static Tree make_concat(size_t size, int depth)
{
    const Recipe *parts[5];
    Tree tree = blank(size);
    size_t count = 1 + random_below(COUNT_OF(parts));
    for (size_t i = 0, at = 0; i < count; i++) {
        size_t length = i + 1 < count ? random_below(size - at + 1) : size - at;
        Tree part = random_tree(length, depth);
        parts[i] = part.recipe;
        memcpy(tree.bytes + at, part.bytes, length);
        at += length;
    }
    tree.recipe = recipe_concat(trees, parts, count);
    return tree;
}

static Tree make_rows(size_t size, int depth)
{
    RowPart parts[3];
    const char *from[COUNT_OF(parts)];
    size_t count = 1 + random_below(COUNT_OF(parts));
    size_t width = parts[0].run = random_size(size / count + 1);
    for (size_t i = 1; i < count; i++) {
        parts[i].run = random_below(8) == 0 ? 0 : random_size(size / count + 1);
        width += parts[i].run;
    }
    size_t rows = howmany(size, width);
    for (size_t i = 0; i < count; i++) {
        parts[i].offset = random_below(9);
        parts[i].stride = random_below(4) ? random_below(2 * parts[i].run + 1) : parts[i].run;
        Tree input = random_tree(parts[i].offset + (rows - 1) * parts[i].stride + parts[i].run, depth);
        parts[i].from = input.recipe;
        from[i] = input.bytes + parts[i].offset;
    }
    Tree tree = blank(rows * width);
    char *end = tree.bytes;
    for (size_t row = 0; row < rows; row++)
        for (size_t i = 0; i < count; i++)
            end = mempcpy(end, from[i] + row * parts[i].stride, parts[i].run);
    tree.recipe = recipe_rows(trees, parts, count, rows);
    return tree;
}

static Tree make_transpose(size_t size, int depth)
{
    size_t item = random_below(2) ? 2 : random_size(size / 4 + 1);
    size_t batch = random_below(2) ? 1 : random_size(howmany(size, item));
    size_t rows = random_size(howmany(size, item * batch));
    size_t columns = howmany(size, item * batch * rows);
    size = batch * rows * columns * item;
    Tree input = random_tree(size, depth);
    Tree tree = blank(size);
    char *end = tree.bytes;
    for (size_t matrix = 0; matrix < batch; matrix++)
        for (size_t column = 0; column < columns; column++)
            for (size_t row = 0; row < rows; row++)
                end = mempcpy(end, input.bytes + ((matrix * rows + row) * columns + column) * item, item);
    tree.recipe = recipe_transpose(trees, input.recipe, batch, rows, columns, item);
    return tree;
}

static Tree make_cast(size_t size, int depth)
{
    KernelFloat from = random_below(3);
    KernelFloat to = random_below(3);
    size_t count = howmany(size, kernel_float_size(to));
    size_t input_size = count * kernel_float_size(from);
    Tree input = random_tree(input_size, depth);
    Tree tree = blank(count * kernel_float_size(to));
    kernel_cast(cpu, tree.bytes, to, KERNEL_PLAIN(input.bytes, input_size), from);
    tree.recipe = recipe_cast(trees, input.recipe, float_types[from], float_types[to]);
    return tree;
}

static Tree make_combine(size_t size, int depth)
{
    Combine how = random_below(3);
    KernelFloat type = random_below(3);
    size = roundup(size, 4);
    Tree first = random_tree(size, depth);
    Tree second = how == COMBINE_EQUAL ? (Tree){recipe_literal(trees, first.bytes, size), first.bytes}
                                       : random_tree(size, depth);
    Tree tree = how == COMBINE_EQUAL ? first : blank(size);
    KernelInput inputs[] = {*KERNEL_PLAIN(first.bytes, size), *KERNEL_PLAIN(second.bytes, size)};
    if (how != COMBINE_EQUAL)
        kernel_reduce(cpu, tree.bytes, inputs, 2, type, how == COMBINE_SUM ? KERNEL_SUM : KERNEL_MEAN);
    tree.recipe = recipe_combine(trees, how, (const Recipe *[]){first.recipe, second.recipe}, 2,
                                 float_types[type], "w");
    return tree;
}

/* The scale of a group, which is one row of a tile. */
static size_t tile_of(ScaleTiles tiles, size_t first_row, size_t group)
{
    return (first_row + group / tiles.across) / tiles.rows * tiles.across + group % tiles.across;
}

/* The values, followed by their scales. */
static Tree make_quantized(size_t size, int depth)
{
    KernelScheme scheme = random_below(KERNEL_FP8_BLOCK + 1);
    int bits = scheme == KERNEL_GROUPWISE ? 2 + (int)random_below(7)
               : scheme >= KERNEL_FP8     ? 8
                                          : 4 << random_below(2);
    KernelQuant quant = {scheme, bits, random_below(3)};
    size_t packed = 8 / kernel_code_bits(kernel_quant_code(quant));
    size_t rows = random_size(size);
    bool is_tiled = scheme >= KERNEL_PACKED;
    ScaleTiles tiles = {is_tiled ? random_size(rows) : 1, 0, is_tiled ? random_size(size / rows) : 1};
    size_t count = rows * tiles.across;
    KernelGroups groups = {tiles.columns = howmany(size, count) * packed, 0};
    size_t input_size = count * groups.size * kernel_float_size(quant.type);
    size_t values_size = count * groups.size / packed;
    Tree input = random_tree(input_size, depth);
    float *absmax = NEW_ARRAY(trees, float, count), *of_tiles = NEW_ARRAY(trees, float, count);
    kernel_absmax(cpu, absmax, KERNEL_PLAIN(input.bytes, input_size), quant.type, groups);
    for (size_t i = 0; i < count; i++) {
        if (!kernel_can_quantize(quant, absmax[i]))
            return input;
        of_tiles[tile_of(tiles, 0, i)] = MAX(of_tiles[tile_of(tiles, 0, i)], absmax[i]);
    }

    Tree tree = blank(values_size + count * sizeof(float));
    for (size_t i = 0; i < count; i++) {
        absmax[i] = of_tiles[tile_of(tiles, 0, i)];
        kernel_float_store(tree.bytes + values_size, tile_of(tiles, 0, i),
                           kernel_quant_scale(quant, absmax[i]), kernel_quant_scale_type(quant));
    }
    kernel_quantize(cpu, tree.bytes, KERNEL_PLAIN(input.bytes, input_size), quant, groups, absmax);
    Quantized made = is_tiled ? recipe_quantize_tiles(trees, input.recipe, quant, tiles, "w")
                              : (scheme == KERNEL_ROWWISE ? recipe_quantize_rows : recipe_quantize_groups)(
                                    trees, input.recipe, float_types[quant.type], count, bits, "w");
    tree.recipe = recipe_concat(trees, (const Recipe *[]){made.values, made.scales}, 2);
    return tree;
}

static Tree make_dequantized(size_t size, int depth)
{
    static const KernelCode codes[] = {KERNEL_INT8,  KERNEL_INT4, KERNEL_UINT8,
                                       KERNEL_UINT4, KERNEL_E4M3, KERNEL_E2M1};
    KernelFloat scale_type = random_below(3), to = random_below(3);
    size_t pairs = howmany(size, 2 * kernel_float_size(to));
    size_t rows = random_size(pairs);
    ScaleTiles tiles = {random_size(rows), 0, random_size(pairs / rows)};
    size_t count = rows * tiles.across;
    tiles.columns = 2 * howmany(pairs, count);
    Decoding decoding = {codes[random_below(COUNT_OF(codes))], float_types[scale_type], tiles,
                         random_below(tiles.rows)};
    size_t values_size = count * tiles.columns * kernel_code_bits(decoding.code) / 8;
    Tree values = random_tree(values_size, depth);
    Tree scales = random_tree(
        (tile_of(tiles, decoding.first_row, count - 1) + 1) * kernel_float_size(scale_type), depth);
    float *of_groups = NEW_ARRAY(trees, float, count);
    for (size_t i = 0; i < count; i++)
        of_groups[i] = kernel_float_load(scales.bytes, tile_of(tiles, decoding.first_row, i), scale_type);
    Tree tree = blank(count * tiles.columns * kernel_float_size(to));
    kernel_dequantize(cpu, tree.bytes, to, KERNEL_PLAIN(values.bytes, values_size), decoding.code,
                      (KernelGroups){tiles.columns, 0}, of_groups);
    tree.recipe =
        recipe_dequantize(trees, (Quantized){values.recipe, scales.recipe}, decoding, float_types[to]);
    return tree;
}

/* Random bytes are seldom weights that a block can hold, so these are small integers. */
static Tree make_blocks(size_t size, int depth)
{
    KernelBlock format = random_below(size < 64 * KIB ? KERNEL_Q6_K + 1 : KERNEL_Q4_K);
    size_t count = howmany(size, kernel_block_bytes(format));
    size_t elements = count * kernel_block_elements(format);
    Tree codes = random_tree(elements, depth), weights = blank(2 * elements);
    float scale = 1;
    kernel_dequantize(cpu, weights.bytes, KERNEL_BF16, KERNEL_PLAIN(codes.bytes, elements), KERNEL_INT8,
                      (KernelGroups){elements, 0}, &scale);
    weights.recipe =
        recipe_dequantize(trees, (Quantized){codes.recipe, recipe_literal(trees, &scale, sizeof scale)},
                          (Decoding){KERNEL_INT8, FLOAT32, {1, elements, 1}, 0}, BFLOAT16);
    Tree tree = blank(count * kernel_block_bytes(format));
    kernel_encode(cpu, tree.bytes, format, KERNEL_PLAIN(weights.bytes, 2 * elements), KERNEL_BF16);
    tree.recipe = recipe_encode_blocks(trees, weights.recipe, BFLOAT16, format, "w");
    return tree;
}

static Tree make_large(size_t size)
{
    const Recipe **parts = NEW_ARRAY(trees, const Recipe *, howmany(size, FILE_SIZE));
    Tree tree = blank(size);
    for (size_t at = 0; at < size; at += FILE_SIZE) {
        Tree part = make_leaf(MIN(FILE_SIZE, size - at));
        parts[at / FILE_SIZE] = part.recipe;
        memcpy(tree.bytes + at, part.bytes, recipe_size(part.recipe));
    }
    tree.recipe = recipe_concat(trees, parts, howmany(size, FILE_SIZE));
    return tree;
}

static Tree random_tree(size_t size, int depth)
{
    static Tree (*const makers[])(size_t, int) = {make_concat,      make_concat, make_rows,    make_rows,
                                                  make_transpose,   make_cast,   make_combine, make_quantized,
                                                  make_dequantized, make_blocks};
    if (size > FILE_SIZE)
        return make_large(size);
    if (size == 0 || depth == 0 || random_below(6) == 0)
        return make_leaf(size);
    Tree tree = makers[random_below(COUNT_OF(makers))](size + random_below(2) * random_below(7), depth - 1);
    size_t offset = random_below(recipe_size(tree.recipe) - size + 1);
    tree = (Tree){recipe_slice(trees, tree.recipe, offset, size), tree.bytes + offset};
    if (random_below(4) == 0)
        tree.recipe = recipe_cached(trees, tree.recipe);
    return tree;
}

static void check_tree(Tree tree)
{
    size_t size = recipe_size(tree.recipe);
    Readable what = readable(tree.recipe);
    char *found = blank(size).bytes;
    for (int i = 0; i < 6; i++) {
        size_t length = random_size(size);
        size_t offset = random_below(size - length + 1);
        if (i == 0)
            recipe_fetch(tree.recipe, offset, length, found);
        else if (i == 1)
            assert_true(recipe_copy(runtime, &what, offset, length, found, &error));
        else
            assert_true(try_read(tree.recipe, offset, length, found, &error));
        assert_true(memcmp(found, tree.bytes + offset, length) == 0);
    }
    assert_reads(tree.recipe, 0, size, tree.bytes);

    uint32_t expected = crc_of(tree.bytes, size);
    uint32_t known;
    if (recipe_known_crc(tree.recipe, &known))
        assert_int_equal(known, expected);
    assert_reads(recipe_crc(trees, tree.recipe), 0, sizeof expected, &expected);
    Sums *sums = sums_new();
    assert_true(audit_recipe(sums, tree.recipe, &error));
    sums_free(sums);
}

/* CKPTFS_TEST_ROUNDS multiplies the number of trees. */
static void check_trees(uint64_t count, size_t largest)
{
    const char *rounds = getenv("CKPTFS_TEST_ROUNDS");
    count *= rounds ? strtoul(rounds, NULL, 10) : 1;
    for (uint64_t seed = 0; seed < count; seed++) {
        seed_random(seed * 7919 + largest);
        trees = arena_child(arena);
        size_t size = largest / 2 + random_size(largest / 2);
        Tree tree = random_tree(size, 1 + (int)random_below(3));
        check_tree((Tree){recipe_cached(trees, tree.recipe), tree.bytes});
        runtime_flush(runtime);
        if (holds_outstanding() == 0)
            arena_clear(trees);
    }
}

static int setup(void **state)
{
    int result = fixture_setup(state);
    for (int i = 0; i < FILES; i++) {
        char *bytes = random_bytes(FILE_SIZE);
        files[i] = (Tree){file_of(arena_printf(arena, "file%d", i), bytes, FILE_SIZE), bytes};
    }
    return result;
}

static void small_trees_match_the_model(void **state)
{
    (void)state;
    check_trees(1000, 40);
    check_trees(500, 20 * KIB);
}

static void large_trees_match_the_model(void **state)
{
    (void)state;
    check_trees(30, 2 * MIB);
}

static void cached_trees_match_the_model_and_all_hit_again(void **state)
{
    (void)state;
    for (int mount = 0; mount < 2; mount++) {
        restart((RuntimeOptions){.cache = CACHE_ALL});
        check_trees(400, 12);
        check_trees(100, 20 * KIB);
        check_trees(10, MIB);
    }
    assert_int_equal(stats.bytes_hashed, 0);
    assert_int_equal(stats.cache_misses, 0);
    assert_true(stats.cache_hits > 500);
}

int main(void)
{
    cpu = kernel_device_open("cpu", NULL, NULL);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(small_trees_match_the_model, setup, fixture_teardown),
        cmocka_unit_test_setup_teardown(large_trees_match_the_model, setup, fixture_teardown),
        cmocka_unit_test_setup_teardown(cached_trees_match_the_model_and_all_hit_again, setup,
                                        fixture_teardown),
    };
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    kernel_device_close(cpu);
    return failed;
}
