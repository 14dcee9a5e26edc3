/* When the memo drops what is idle, by a clock that the test moves. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <time.h>

#include <cmocka.h>

#include "reshard/base/memo.h"

static time_t seconds;

int fake_clock(clockid_t clock, struct timespec *now) __asm__("__wrap_clock_gettime");
int fake_clock(clockid_t clock, struct timespec *now)
{
    (void)clock;
    *now = (struct timespec){.tv_sec = seconds};
    return 0;
}

typedef struct {
    Arena *arena;
    Memo *memo;
    int scans, files; /* that are alive */
} Bench;

static void count_down(void *count)
{
    --*(int *)count;
}

static void *make_counted(Arena *arena, void *count)
{
    ++*(int *)count;
    arena_defer(arena, count_down, count);
    return count;
}

/* One request: for the scan, and a file of it if one is named. Returns that file, still held. */
static Item *request(Bench *bench, const char *name)
{
    Arena *holder = arena_new();
    Item *scan = memo_get(bench->memo, holder, NULL, "scan", make_counted, &bench->scans);
    Item *file = name ? memo_get(bench->memo, holder, scan, name, make_counted, &bench->files) : NULL;
    if (file)
        item_retain(file);
    arena_free(holder);
    return file;
}

static void assert_alive_after(Bench *bench, time_t wait, int scans, int files)
{
    seconds += wait;
    memo_tidy(bench->memo);
    assert_int_equal(bench->scans, scans);
    assert_int_equal(bench->files, files);
}

static void a_scan_goes_in_the_same_minute_as_its_file(void **state)
{
    item_release(request(*state, "a"));
    assert_alive_after(*state, 59, 1, 1);
    assert_alive_after(*state, 1, 0, 0);
}

static void each_use_starts_the_minute_again(void **state)
{
    item_release(request(*state, "a"));
    assert_alive_after(*state, 40, 1, 1);
    request(*state, NULL);
    assert_alive_after(*state, 40, 1, 0);
    assert_alive_after(*state, 20, 0, 0);
}

static void the_minute_of_an_open_file_starts_when_it_is_closed(void **state)
{
    Item *file = request(*state, "a");
    assert_alive_after(*state, 3600, 1, 1);
    item_release(file);
    assert_alive_after(*state, 59, 1, 1);
    assert_alive_after(*state, 1, 0, 0);
}

static void *make_mebibyte(Arena *arena, void *count)
{
    arena_alloc(arena, 1 << 20, 1);
    return make_counted(arena, count);
}

static void the_budget_counts_scans_that_only_idle_files_hold(void **state)
{
    Bench *bench = *state;
    for (int tag = 0; tag < 100; tag++) {
        char name[16];
        snprintf(name, sizeof name, "%d", tag);
        Arena *holder = arena_new();
        Item *scan = memo_get(bench->memo, holder, NULL, name, make_mebibyte, &bench->scans);
        memo_get(bench->memo, holder, scan, "file", make_counted, &bench->files);
        arena_free(holder);
    }
    assert_in_range(bench->scans, 30, 32);
}

static void *make_large(Arena *arena, void *count)
{
    arena_alloc(arena, 100 << 20, 1);
    return make_counted(arena, count);
}

/* As a look-up in a tag does it: the root's scan is released last. */
static void look_up_in_large_tag(Bench *bench, int number, void *(*make)(Arena *, void *))
{
    char name[16];
    snprintf(name, sizeof name, "%d", number);
    Arena *holder = arena_new();
    memo_get(bench->memo, holder, NULL, "root", make_counted, &bench->scans);
    Item *scan = memo_get(bench->memo, holder, NULL, "tag", make_large, &bench->scans);
    Item *plan = memo_get(bench->memo, holder, scan, "view", make_mebibyte, &bench->scans);
    memo_get(bench->memo, holder, plan, name, make, &bench->files);
    arena_free(holder);
}

static void a_large_scan_buys_its_files_no_room_but_the_last_stays(void **state)
{
    Bench *bench = *state;
    for (int file = 0; file < 100; file++)
        look_up_in_large_tag(bench, file, make_mebibyte);
    assert_in_range(bench->files, 30, 32);
    look_up_in_large_tag(bench, 100, make_large);
    assert_alive_after(bench, 0, 3, 1);
}

typedef struct {
    Bench *bench;
    Item *scan;
    int scans_seen;
} Witness;

/* As another thread may, while a file is being freed. */
static void release_scan(void *argument)
{
    Witness *witness = argument;
    item_release(witness->scan);
    witness->scans_seen = witness->bench->scans;
}

static void *make_witness(Arena *arena, void *witness)
{
    arena_defer(arena, release_scan, witness);
    return witness;
}

static void a_scan_lasts_until_its_file_has_been_freed(void **state)
{
    Bench *bench = *state;
    Arena *holder = arena_new();
    Witness witness = {bench, memo_get(bench->memo, holder, NULL, "scan", make_counted, &bench->scans), 0};
    memo_get(bench->memo, holder, witness.scan, "file", make_witness, &witness);
    item_retain(witness.scan);
    arena_free(holder);
    item_forget(witness.scan);
    assert_int_equal(witness.scans_seen, 1);
    assert_int_equal(bench->scans, 0);
}

static void items_that_hold_no_file_never_expire(void **state)
{
    Bench *bench = *state;
    bench->memo = memo_new(bench->arena, false);
    item_release(request(bench, "a"));
    assert_alive_after(bench, 3600, 1, 1);
}

static int set_up(void **state)
{
    static Bench bench;
    bench = (Bench){.arena = arena_new()};
    bench.memo = memo_new(bench.arena, true);
    *state = &bench;
    return 0;
}

static int tear_down(void **state)
{
    arena_free(((Bench *)*state)->arena);
    return 0;
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(a_scan_goes_in_the_same_minute_as_its_file, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_large_scan_buys_its_files_no_room_but_the_last_stays, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(each_use_starts_the_minute_again, set_up, tear_down),
        cmocka_unit_test_setup_teardown(the_minute_of_an_open_file_starts_when_it_is_closed, set_up,
                                        tear_down),
        cmocka_unit_test_setup_teardown(the_budget_counts_scans_that_only_idle_files_hold, set_up, tear_down),
        cmocka_unit_test_setup_teardown(a_scan_lasts_until_its_file_has_been_freed, set_up, tear_down),
        cmocka_unit_test_setup_teardown(items_that_hold_no_file_never_expire, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
