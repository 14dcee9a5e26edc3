/* The cache folder on its own: damage, limits and other processes. */
#include <fcntl.h>
#include <ftw.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

#include "reshard/cache/folder.h"
#include "reshard/cache/store.h"

enum { SIZE = 2 * EXTENT + 100, LIMIT = 4 * SIZE + SIZE / 2 };

static char root[PATH_MAX];
static Cache *cache;
static Error error;

static int setup(void **state)
{
    (void)state;
    snprintf(root, sizeof root, "/tmp/ckptfs-test-XXXXXX");
    cache = mkdtemp(root) ? cache_open(root, LIMIT, &error) : NULL;
    return cache ? 0 : -1;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status;
    (void)type;
    (void)place;
    return remove(path);
}

static int teardown(void **state)
{
    (void)state;
    cache_close(cache);
    return nftw(root, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

/* Entry `number` has a key of that byte, and each of its extents is filled with the number plus the index. */
static CacheEntry entry_of(int number)
{
    CacheEntry entry = {.cache = cache, .size = SIZE};
    memset(&entry.key, number, sizeof entry.key);
    return entry;
}

static bool fill(void *context, uint64_t index, void *out)
{
    const CacheEntry *entry = context;
    memset(out, (int)(entry->key.bytes[0] + index), extent_size(entry->size, index));
    return true;
}

static bool put(int number)
{
    CacheEntry entry = entry_of(number);
    return cache_entry_write(&entry, fill, &entry);
}

/* Whether all of it can be read; aborts on a wrong byte, so that it serves in child processes too. */
static bool get(int number)
{
    static char found[EXTENT];
    static char expected[EXTENT];
    CacheEntry entry = entry_of(number);
    bool ok = cache_entry_exists(&entry);
    for (uint64_t index = 0; ok && index * EXTENT < SIZE; index++) {
        ok = cache_entry_read(&entry, index, found) && fill(&entry, index, expected);
        if (ok && memcmp(found, expected, extent_size(SIZE, index)) != 0)
            abort();
    }
    return ok;
}

static int open_named(const char *name)
{
    int folder = folder_open(cache, false);
    int fd = openat(folder, name, O_RDWR);
    close(folder);
    assert_true(fd >= 0);
    return fd;
}

static int open_entry(int number)
{
    char name[CACHE_NAME_SIZE];
    for (size_t i = 0; i < sizeof(Key); i++)
        snprintf(name + 2 * i, 3, "%02x", number & 255);
    return open_named(name);
}

static void flip(int fd, off_t offset)
{
    char byte;
    assert_int_equal(pread(fd, &byte, 1, offset), 1);
    byte ^= 1;
    assert_int_equal(pwrite(fd, &byte, 1, offset), 1);
}

static CacheUsage usage(void)
{
    CacheUsage found;
    assert_true(cache_usage(cache, &found, &error));
    return found;
}

static void damage_anywhere_in_an_entry_is_a_miss(void **state)
{
    (void)state;
    const off_t offsets[] = {0, 7, 16, 30, 56, EXTENT + 57, EXTENT + 100, SIZE + 67};
    for (size_t i = 0; i < sizeof offsets / sizeof *offsets; i++) {
        assert_true(put(1) && get(1));
        int fd = open_entry(1);
        flip(fd, offsets[i]);
        close(fd);
        assert_false(get(1));
    }
}

static void a_damaged_note_is_a_miss_and_its_book_recovers(void **state)
{
    (void)state;
    Key keys[] = {{{0, 1}}, {{0, 2}}};
    for (off_t offset = 0; offset < 44; offset++) {
        uint32_t value = 0;
        assert_true(cache_prune(cache, 0, &error));
        assert_true(note_write(cache, &keys[0], "abc", 4));
        int fd = open_named("notes-00");
        flip(fd, offset);
        close(fd);
        assert_false(note_read(cache, &keys[0], &value, sizeof value));
        assert_true(note_write(cache, &keys[1], "xyz", 4));
        assert_true(note_read(cache, &keys[1], &value, sizeof value));
        assert_memory_equal(&value, "xyz", 4);
    }
}

static void a_full_book_keeps_its_newest_notes(void **state)
{
    (void)state;
    char value[LARGEST_NOTE];
    for (int i = 0; i < 250; i++) {
        memset(value, i, sizeof value);
        assert_true(note_write(cache, &(Key){{0, (uint8_t)i}}, value, sizeof value));
    }
    assert_int_equal(usage().files, 1);
    assert_in_range(usage().bytes, 100 << 10, 256 << 10);
    assert_false(note_read(cache, &(Key){{0, 0}}, value, sizeof value));
    assert_true(note_read(cache, &(Key){{0, 200}}, value, sizeof value));
    assert_int_equal((uint8_t)value[LARGEST_NOTE - 1], 200);
}

static void the_least_recently_used_entry_goes(void **state)
{
    (void)state;
    for (int number = 1; number <= 4; number++) {
        assert_true(put(number));
        int fd = open_entry(number);
        assert_int_equal(futimens(fd, (struct timespec[]){{number, 0}, {number, 0}}), 0);
        close(fd);
    }
    assert_true(get(1) && put(5));
    assert_false(get(2));
    assert_true(get(1) && get(3) && get(4) && get(5));

    CacheEntry huge = {cache, {{9}}, LIMIT};
    assert_false(cache_entry_write(&huge, fill, &huge));
    assert_int_equal(usage().files, 4);
    assert_true(cache_prune(cache, 0, &error));
    assert_int_equal(usage().bytes, 0);
}

static bool die_midway(void *context, uint64_t index, void *out)
{
    if (index == 1)
        raise(SIGKILL);
    return fill(context, index, out);
}

static void a_killed_writer_leaves_no_entry_and_is_cleaned_up(void **state)
{
    (void)state;
    CacheEntry entry = entry_of(1);
    pid_t child = fork();
    if (child == 0)
        _exit(cache_entry_write(&entry, die_midway, &entry));
    waitpid(child, NULL, 0);
    assert_int_equal(usage().files, 1);
    assert_false(get(1));
    assert_true(put(1) && get(1));
    assert_int_equal(usage().files, 1);
}

static void assert_children_succeed(void)
{
    for (int status; wait(&status) > 0;)
        assert_int_equal(status, 0);
}

static void a_write_that_fails_leaves_nothing(void **state)
{
    (void)state;
    if (fork() == 0) {
        signal(SIGXFSZ, SIG_IGN);
        setrlimit(RLIMIT_FSIZE, &(struct rlimit){EXTENT, EXTENT});
        _exit(put(1));
    }
    assert_children_succeed();
    assert_int_equal(usage().files, 0);
}

static void processes_share_the_limit(void **state)
{
    (void)state;
    for (int child = 0; child < 4; child++) {
        if (fork() != 0)
            continue;
        for (int round = 0; round < 60; round++)
            if (!get((round + child) % 9))
                put((round + child) % 9);
        _exit(0);
    }
    assert_children_succeed();
    assert_in_range(usage().bytes, SIZE, LIMIT);
}

static void a_folder_that_others_can_reach_is_not_used(void **state)
{
    (void)state;
    assert_true(put(1));
    assert_int_equal(chmod(cache->path, 0770), 0);
    assert_false(get(1));
    assert_false(put(2));
    assert_int_equal(chmod(cache->path, 0700), 0);
    assert_true(get(1));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(damage_anywhere_in_an_entry_is_a_miss, setup, teardown),
        cmocka_unit_test_setup_teardown(a_damaged_note_is_a_miss_and_its_book_recovers, setup, teardown),
        cmocka_unit_test_setup_teardown(a_full_book_keeps_its_newest_notes, setup, teardown),
        cmocka_unit_test_setup_teardown(the_least_recently_used_entry_goes, setup, teardown),
        cmocka_unit_test_setup_teardown(a_killed_writer_leaves_no_entry_and_is_cleaned_up, setup, teardown),
        cmocka_unit_test_setup_teardown(a_write_that_fails_leaves_nothing, setup, teardown),
        cmocka_unit_test_setup_teardown(processes_share_the_limit, setup, teardown),
        cmocka_unit_test_setup_teardown(a_folder_that_others_can_reach_is_not_used, setup, teardown),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
