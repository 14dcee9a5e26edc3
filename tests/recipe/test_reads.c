/* What a read costs, and what it refuses. */
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

#include "reshard/recipe/audit.h"
#include "reshard/recipe/runtime.h"
#include "tests/recipe/fixture.h"

enum { ROW = 8 * KIB, ROWS = 512, SIZE = ROW * ROWS };

static const Recipe *columns(const Recipe *matrix, uint64_t offset, uint64_t run)
{
    return recipe_rows(arena, &(RowPart){matrix, offset, ROW, run}, 1, ROWS);
}

static const Recipe *join(const Recipe *first, const Recipe *second)
{
    return recipe_concat(arena, (const Recipe *[]){first, second}, 2);
}

static bool keep_first_address(void *address, const struct iovec *pieces, int count, Error *failure)
{
    (void)failure;
    *(void **)address = pieces[0].iov_base;
    return count > 0;
}

static void contiguous_data_and_long_runs_are_not_copied(void **state)
{
    (void)state;
    write_file("a", random_bytes(SIZE), SIZE);
    Source *source = source_open(arena, path_of("a"), "a");
    const Recipe *file = recipe_source(arena, source);
    const Recipe *recipes[] = {recipe_slice(arena, file, 10, MIB), columns(file, 10, ROW / 2)};
    for (size_t i = 0; i < COUNT_OF(recipes); i++) {
        Readable what = readable(recipe_cached(arena, recipes[i]));
        void *address;
        assert_true(recipe_read(runtime, &what, 0, MIB, keep_first_address, (void *)&address, &error));
        assert_ptr_equal(address, mapping_bytes(source_mapping(source)) + 10);
    }
    assert_int_equal(stats.source_bytes_read, 2 * MIB);
}

static void a_read_computes_its_own_bytes_and_each_scale_once(void **state)
{
    (void)state;
    restart((RuntimeOptions){.cache = CACHE_AUTO});
    Quantized made =
        recipe_quantize_groups(arena, file_of("a", random_bytes(SIZE), SIZE), FLOAT16, 8, 8, "w");
    const Recipe *values = recipe_cached(arena, made.values);
    char out[100];
    assert_true(try_read(values, 5000, 100, out, &error));
    assert_true(try_read(values, 0, 100, out, &error));
    assert_true(try_read(made.scales, 0, 4, out, &error));
    runtime_flush(runtime);
    assert_int_equal(stats.bytes_computed, 204);
    assert_int_equal(stats.source_bytes_read, SIZE / 8 + 400);
    assert_int_equal(stats.bytes_hashed, 0);
}

static void bad_values_fail_only_the_reads_that_need_them(void **state)
{
    (void)state;
    restart((RuntimeOptions){.cache = CACHE_AUTO});
    char *bytes = random_bytes(SIZE);
    const Recipe *good = file_of("a", bytes, SIZE);
    memcpy(bytes + 9 * ROW, &(uint16_t){0x7e00}, 2);
    const Recipe *bad = file_of("b", bytes, SIZE);

    const Recipe *values =
        recipe_cached(arena, recipe_quantize_rows(arena, bad, FLOAT16, ROWS, 8, "fc.weight").values);
    assert_read_fails(values, 9 * ROW / 2, 1, EIO, "fc.weight cannot be quantized: its row 9");
    assert_true(try_read(values, 0, 9 * ROW / 2, arena_alloc(arena, SIZE, 1), &error));

    const Recipe *equal =
        recipe_combine(arena, COMBINE_EQUAL, (const Recipe *[]){good, bad}, 2, FLOAT16, "ln.bias");
    assert_read_fails(equal, 0, SIZE, EIO, "replicas=");
    assert_reads(equal, 0, 9 * ROW, bytes);
}

/* A record of one flipped bit, with the CRC of the true bytes. */
static const Recipe *damaged_record(char *bytes, uint32_t *crc)
{
    *crc = crc_of(bytes, SIZE);
    bytes[SIZE - 2] ^= 1;
    return recipe_record(arena, file_of("shard.pt", bytes, SIZE), *crc, "data/7", "a chunk");
}

static const Recipe *directory_of(const Recipe *first, const Recipe *second)
{
    const Recipe *crcs[] = {recipe_crc(arena, first), recipe_crc(arena, second)};
    return recipe_directory(arena, join(crcs[0], crcs[1]), crcs, 2);
}

static void damage_never_gains_a_valid_crc(void **state)
{
    (void)state;
    uint32_t crc;
    char *bytes = random_bytes(SIZE);
    const Recipe *record = damaged_record(bytes, &crc);
    const Recipe *other = recipe_zeros(arena, SIZE);
    const Recipe *covering[] = {
        recipe_cached(arena, recipe_cast(arena, record, FLOAT16, BFLOAT16)),
        recipe_quantize_groups(arena, record, FLOAT16, 4, 8, "w").values,
        recipe_rows(arena, (RowPart[]){{record, 0, ROW, ROW}, {other, 0, ROW, ROW}}, 2, ROWS),
        recipe_transpose(arena, record, 1, ROWS, ROW / 2, 2),
        join(recipe_slice(arena, record, 100, SIZE - 100), recipe_slice(arena, record, 0, 100)),
        join(columns(record, 64, ROW - 64), columns(record, 0, 64)),
    };
    for (size_t i = 0; i < COUNT_OF(covering); i++)
        assert_read_fails(recipe_crc(arena, covering[i]), 0, 4, EIO,
                          "shard.pt: record data/7 of a chunk is damaged");
    const Recipe *halves = directory_of(columns(record, 0, ROW / 2), columns(record, ROW / 2, ROW / 2));
    assert_read_fails(halves, 0, 1, EIO, "shard.pt: record data/7 of a chunk is damaged");

    /* Whole records are not read: they keep the CRC that shows their damage. */
    stats = (Stats){0};
    uint32_t twice = (uint32_t)crc32_combine(crc, crc, SIZE);
    assert_reads(recipe_crc(arena, join(record, record)), 0, 4, &twice);
    assert_int_equal(stats.source_bytes_read, 0);

    /* A rank that needs half of a record reads only that. */
    assert_true(try_read(recipe_crc(arena, columns(record, 0, ROW / 2)), 0, 4, &crc, &error));
    assert_int_equal(stats.source_bytes_read, SIZE / 2);
}

static const Recipe *halves_of(const Recipe *record, const Recipe *again)
{
    return directory_of(recipe_slice(arena, record, 0, SIZE / 2),
                        recipe_slice(arena, again, SIZE / 2, SIZE / 2));
}

static void a_file_checks_a_record_that_its_crcs_cover_only_together(void **state)
{
    (void)state;
    uint32_t crc;
    const Recipe *record = damaged_record(random_bytes(SIZE), &crc);
    const Recipe *parsed_again = recipe_record(arena, open_file("shard.pt"), crc, "data/7", "a chunk");
    assert_read_fails(halves_of(record, parsed_again), 0, 8, EIO, "record data/7 of a chunk is damaged");

    /* A copy meets each CRC alone, and leaves it in the cache. */
    restart((RuntimeOptions){.cache = CACHE_AUTO});
    for (uint64_t offset = 0; offset < SIZE; offset += SIZE / 2)
        assert_true(
            try_read(recipe_crc(arena, recipe_slice(arena, record, offset, SIZE / 2)), 0, 4, &crc, &error));
    restart((RuntimeOptions){.cache = CACHE_AUTO});
    assert_read_fails(halves_of(record, record), 0, 8, EIO, "record data/7 of a chunk is damaged");
    assert_int_equal(stats.cache_hits, 2);
}

static void the_cache_remembers_that_such_a_record_is_sound(void **state)
{
    (void)state;
    char *bytes = random_bytes(SIZE);
    const Recipe *file = file_of("shard.pt", bytes, SIZE);
    uint32_t crcs[] = {crc_of(bytes, SIZE / 2), crc_of(bytes + SIZE / 2, SIZE / 2)};
    for (int mount = 0; mount < 2; mount++) {
        restart((RuntimeOptions){.cache = CACHE_AUTO});
        const Recipe *record = recipe_record(arena, file, crc_of(bytes, SIZE), "data/7", "a chunk");
        assert_reads(halves_of(record, record), 0, sizeof crcs, crcs);
        assert_int_equal(stats.source_bytes_read > 0, mount == 0);
    }
}

static void audits_sum_a_record_once_however_it_is_cut(void **state)
{
    (void)state;
    uint32_t crc;
    const Recipe *record = damaged_record(random_bytes(SIZE), &crc);
    Sums *sums = sums_new();
    for (uint64_t column = 0; column < ROW; column += ROW / 4) {
        const Recipe *piece = columns(record, column, ROW / 4);
        Audit *audit = audit_open(sums, piece, &error);
        assert_true(audit_range(audit, 0, recipe_size(piece) / 2, &error));
        assert_int_equal(stats.source_bytes_read, column ? SIZE : SIZE / 2);
        assert_false(audit_finish(audit, &error));
        assert_non_null(strstr(error.message, "shard.pt: record data/7 of a chunk is damaged"));
        audit_close(audit);
    }
    assert_int_equal(stats.source_bytes_read, SIZE);
    sums_free(sums);
}

static void any_read_of_a_deflated_record_checks_it(void **state)
{
    (void)state;
    char *bytes = random_bytes(MIB);
    const Recipe *stream = deflated(bytes, MIB);
    assert_reads(recipe_inflate(arena, stream, MIB, crc_of(bytes, MIB), "data/0"), 0, 8, bytes);
    assert_read_fails(recipe_inflate(arena, stream, MIB, crc_of(bytes, MIB) ^ 1, "data/0"), 0, 8, EIO,
                      "CRC-32");
}

static void *read_directory(void *directory)
{
    Error failure;
    try_read(directory, 0, 8, (char[8]){0}, &failure);
    return NULL;
}

static void many_readers_share_one_crc_pass(void **state)
{
    (void)state;
    const char *bytes = random_bytes(SIZE);
    const Recipe *file = file_of("a", bytes, SIZE);
    const Recipe *directory = directory_of(file, recipe_slice(arena, file, 1, MIB));
    run_threads(8, read_directory, (void *)directory);
    assert_reads(directory, 0, 8, (uint32_t[]){crc_of(bytes, SIZE), crc_of(bytes + 1, MIB)});
    assert_int_equal(stats.source_bytes_read, SIZE + MIB);
}

static void offsets_past_4_gib(void **state)
{
    (void)state;
    const uint64_t far = (uint64_t)9 << 30;
    int fd = open(path_of("sparse"), O_WRONLY | O_CREAT, 0600);
    assert_int_equal(pwrite(fd, "\x00\x3c\x00\x40", 4, (off_t)far), 4); /* 1 and 2 in fp16 */
    assert_int_equal(ftruncate(fd, (off_t)far + ROW), 0);
    close(fd);
    const Recipe *file = open_file("sparse");
    const Recipe *half = recipe_rows(arena, &(RowPart){file, 0, ROW, ROW / 2}, 1, far / ROW + 1);
    assert_reads(recipe_cast(arena, half, FLOAT16, FLOAT32), far - 4, 12, (float[]){0, 1, 2});
    assert_reads(recipe_transpose(arena, file, 1, far / ROW + 1, ROW / 2, 2), far / ROW * 2, 2, "\x00\x3c");
    assert_reads(recipe_quantize_rows(arena, file, FLOAT16, far / ROW + 1, 8, "w").values, far / 2 + 1, 1,
                 "\x7f");

    uint32_t expected = crc_of((char[9]){0}, 9);
    for (uint64_t size = 9; size < far; size *= 2)
        expected = (uint32_t)crc32_combine(expected, expected, (z_off_t)size);
    assert_reads(recipe_crc(arena, recipe_zeros(arena, far)), 0, 4, &expected);
}

static void a_deflate_stream_must_give_its_exact_size(void **state)
{
    (void)state;
    const Recipe *stream = deflated(random_bytes(MIB), MIB);
    const Recipe *wrong[] = {
        recipe_inflate(arena, stream, MIB - 1, 0, "data/0"),
        recipe_inflate(arena, stream, MIB + 1, 0, "data/0"),
        recipe_inflate(arena, recipe_slice(arena, stream, 0, 100 * KIB), MIB, 0, "data/0"),
        recipe_inflate(arena, recipe_literal(arena, "\xff\xff\xff", 3), 100, 0, "data/0"),
    };
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        assert_read_fails(wrong[i], 0, 10, EIO, "data/0 is damaged");
}

static void make_bad_recipe(void *which)
{
    const Recipe *ten = recipe_zeros(arena, 10);
    const Recipe *huge = recipe_zeros(arena, INT64_MAX);
    switch (*(int *)which) {
    case 0:
        recipe_slice(arena, ten, 2, UINT64_MAX);
        break;
    case 1:
        recipe_rows(arena, &(RowPart){ten, 0, (uint64_t)1 << 63, 1}, 1, 3);
        break;
    case 2:
        join(huge, ten);
        break;
    case 3:
        recipe_cast(arena, ten, FLOAT32, FLOAT16);
        break;
    case 4:
        recipe_quantize_rows(arena, ten, FLOAT16, 1, 4, "w");
        break;
    case 5:
        recipe_inflate(arena, ten, SIZE, 0, "bomb");
        break;
    case 6:
        recipe_load(arena, recipe_record(arena, ten, 1234, "data.pkl", "shard.pt"));
        break;
    default:
        for (int depth = 0; depth < 1000; depth++)
            ten = recipe_transpose(arena, ten, 1, 2, 5, 1);
    }
}

static void impossible_recipes_are_refused(void **state)
{
    (void)state;
    for (int which = 0; which <= 7; which++)
        assert_false(attempt(make_bad_recipe, &which, &error));
    assert_read_fails(recipe_zeros(arena, 10), 5, 6, EINVAL, "outside");
}

/* Memory that held one file's recipe may later hold a smaller one's. */
static void a_sweep_is_not_taken_for_that_of_another_size(void **state)
{
    (void)state;
    Recipe *file = (Recipe *)recipe_zeros(arena, 64 * (uint64_t)MIB);
    Reading reading = {.runtime = runtime, .what = &(Readable){.recipe = file}, .error = &error};
    uint64_t gaps = 0;
    for (uint64_t offset = 0; offset < file->size; offset += 4 * (uint64_t)MIB)
        gaps += ahead_notice(runtime->ahead, &reading, (Range){file, offset, MIB}).gaps.size;
    assert_true(gaps > 0);
    file->size = 2 * (uint64_t)MIB;
    for (int reads = 0; reads < 64; reads++)
        assert_int_equal(ahead_notice(runtime->ahead, &reading, (Range){file, 0, MIB}).gaps.size, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(contiguous_data_and_long_runs_are_not_copied),
        FIXTURE_TEST(a_read_computes_its_own_bytes_and_each_scale_once),
        FIXTURE_TEST(bad_values_fail_only_the_reads_that_need_them),
        FIXTURE_TEST(damage_never_gains_a_valid_crc),
        FIXTURE_TEST(a_file_checks_a_record_that_its_crcs_cover_only_together),
        FIXTURE_TEST(the_cache_remembers_that_such_a_record_is_sound),
        FIXTURE_TEST(audits_sum_a_record_once_however_it_is_cut),
        FIXTURE_TEST(any_read_of_a_deflated_record_checks_it),
        FIXTURE_TEST(many_readers_share_one_crc_pass),
        FIXTURE_TEST(a_sweep_is_not_taken_for_that_of_another_size),
        FIXTURE_TEST(offsets_past_4_gib),
        FIXTURE_TEST(a_deflate_stream_must_give_its_exact_size),
        FIXTURE_TEST(impossible_recipes_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
