/* Sources that change, vanish or are not files at all. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "tests/recipe/fixture.h"

enum { SIZE = 2 * MIB, DESCRIPTORS = 128 };

static const Recipe *as_bf16(const Recipe *recipe)
{
    return recipe_cast(arena, recipe, FLOAT16, BFLOAT16);
}

static void a_truncated_file_fails_every_kind_of_read(void **state)
{
    (void)state;
    const Recipe *files[] = {file_of("a", random_bytes(SIZE), SIZE), open_file("a"), open_file("a"),
                             open_file("a")};
    assert_int_equal(truncate(path_of("a"), 100), 0);
    assert_read_fails(files[0], 0, 200, ESTALE, "a changed"); /* zeros within the page, and no signal */
    assert_read_fails(files[1], MIB, MIB, ESTALE, "a changed");
    assert_read_fails(as_bf16(files[2]), 0, SIZE, ESTALE, "a changed");
    assert_read_fails(recipe_crc(arena, files[3]), 0, 4, ESTALE, "a changed");
}

static void a_rewrite_shows_even_with_its_mtime_restored(void **state)
{
    (void)state;
    write_file("a", "original", 8);
    Source *source = source_open(arena, path_of("a"), "a");
    write_file("a", "modified", 8);
    const struct stat *before = source_stat(source);
    assert_int_equal(
        utimensat(AT_FDCWD, path_of("a"), (struct timespec[]){before->st_atim, before->st_mtim}, 0), 0);
    assert_false(source_is_current(source));
    assert_read_fails(recipe_source(arena, source), 0, 8, ESTALE, "a changed");
}

static void a_deleted_or_replaced_file_keeps_its_bytes(void **state)
{
    (void)state;
    const Recipe *deleted = file_of("a", "deleted", 7);
    write_file("b", "earlier", 7);
    write_file("c", "another", 7);
    Source *replaced = source_open(arena, path_of("b"), "b");
    assert_true(source_is_current(replaced));
    assert_int_equal(unlink(path_of("a")), 0);
    assert_int_equal(rename(path_of("c"), path_of("b")), 0);
    assert_reads(deleted, 0, 7, "deleted");
    assert_reads(recipe_source(arena, replaced), 0, 7, "earlier");
    assert_false(source_is_current(replaced));
}

static bool truncate_and_touch(void *touched, const struct iovec *pieces, int count, Error *failure)
{
    (void)failure;
    assert_int_equal(count, 1);
    assert_int_equal(truncate(path_of("a"), 0), 0);
    memcpy(touched, pieces[0].iov_base, pieces[0].iov_len);
    return true;
}

static void a_fault_inside_a_sink_fails_the_read(void **state)
{
    (void)state;
    Readable what = readable(file_of("a", random_bytes(SIZE), SIZE));
    assert_false(recipe_read(runtime, &what, 0, MIB, truncate_and_touch, arena_alloc(arena, MIB, 1), &error));
    assert_int_equal(error.code, ESTALE);
}

typedef struct {
    const Recipe *recipe;
    const char *expected;
    const char *path;
    atomic_int reads;
    atomic_int wrong;
} Race;

static void *read_until_cut_off(void *argument)
{
    Race *race = argument;
    char *found = malloc(SIZE);
    Error failure;
    while (try_read(race->recipe, 0, SIZE, found, &failure)) {
        race->wrong += memcmp(found, race->expected, SIZE) != 0;
        if (++race->reads == 6)
            race->wrong += truncate(race->path, SIZE / 2 + 100) != 0;
    }
    race->wrong += failure.code != ESTALE && failure.code != EIO;
    free(found);
    return NULL;
}

static void readers_racing_a_truncation_get_true_bytes_or_an_error(void **state)
{
    (void)state;
    const char *bytes = random_bytes(SIZE);
    for (int round = 0; round < 10; round++) {
        const Recipe *file = file_of("a", bytes, SIZE);
        const Recipe *halves = recipe_rows(arena, &(RowPart){file, 0, 64, 32}, 1, SIZE / 64);
        const Recipe *recipe = round % 2 ? file : recipe_cast(arena, halves, FLOAT16, FLOAT32);
        Race race = {.recipe = recipe, .expected = recipe_load(arena, recipe), .path = path_of("a")};
        run_threads(4, read_until_cut_off, &race);
        assert_int_equal(race.wrong, 0);
        assert_true(race.reads >= 6);
    }
}

static void more_sources_than_descriptors(void **state)
{
    (void)state;
    enum { COUNT = 2000 };
    const char *bytes = random_bytes(COUNT * 8);
    const Recipe **parts = NEW_ARRAY(arena, const Recipe *, COUNT);
    for (size_t i = 0; i < COUNT; i++)
        write_file(arena_printf(arena, "%zu", i), bytes + i * 8, 8);
    for (size_t i = 0; i < COUNT; i++)
        parts[i] = open_file(arena_printf(arena, "%zu", i));
    const Recipe *all = recipe_concat(arena, parts, COUNT);
    assert_reads(all, 0, COUNT * 8, bytes);
    assert_memory_equal(recipe_load(arena, all), bytes, COUNT * 8);

    write_file("1999", "modified", 8);
    assert_read_fails(all, 0, COUNT * 8, ESTALE, "1999 changed");
    assert_reads(all, 0, 800, bytes);
}

static void open_named(void *name)
{
    open_file(name);
}

static void only_regular_files_are_opened(void **state)
{
    (void)state;
    assert_int_equal(mkfifo(path_of("pipe"), 0600), 0);
    assert_int_equal(mkdir(path_of("folder"), 0700), 0);
    assert_int_equal(symlink("/dev/zero", path_of("device")), 0);
    char *names[] = {"pipe", "folder", "device"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        assert_false(attempt(open_named, names[i], &error));
        assert_non_null(strstr(error.message, "not a regular file"));
    }
    assert_false(attempt(open_named, "missing", &error));
    assert_int_equal(error.code, ENOENT);
    assert_string_equal(recipe_load(arena, file_of("empty", "", 0)), "");
}

int main(void)
{
    if (setrlimit(RLIMIT_NOFILE, &(struct rlimit){DESCRIPTORS, DESCRIPTORS}) != 0)
        return 1;
    const struct CMUnitTest tests[] = {
        FIXTURE_TEST(a_truncated_file_fails_every_kind_of_read),
        FIXTURE_TEST(a_rewrite_shows_even_with_its_mtime_restored),
        FIXTURE_TEST(a_deleted_or_replaced_file_keeps_its_bytes),
        FIXTURE_TEST(a_fault_inside_a_sink_fails_the_read),
        FIXTURE_TEST(readers_racing_a_truncation_get_true_bytes_or_an_error),
        FIXTURE_TEST(more_sources_than_descriptors),
        FIXTURE_TEST(only_regular_files_are_opened),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
