/* Fails the Nth allocation, and the Nth system call, for every N, over a scan, a read and the cache's writes.
 * Each run must give an error or the right bytes. Once the fault has passed, the same engine and the cache
 * that it left must give the right bytes.
 */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/faults/inject.h"
#include "tests/faults/view_digest.h"

/* Under AddressSanitizer arenas allocate each object on its own, and runs are slow: it skips one call more
 * for every THINNING that it has passed. */
#ifdef __SANITIZE_ADDRESS__
enum { THINNING = 12 };
#else
enum { THINNING = 1 << 30 };
#endif

static Arena *arena;
static char scratch[] = "/dev/shm/ckptfs-faults-XXXXXX";
static Options options;

static const char *path_of(const char *name)
{
    return arena_printf(arena, "%s/%s", scratch, name);
}

static void write_text(const char *name, const char *text)
{
    FILE *file = fopen(path_of(name), "w");
    assert_non_null(file);
    fputs(text, file);
    assert_int_equal(fclose(file), 0);
}

/* The descriptor overrides the shards' QKV version, and one file is only a link: to overlook either in
 * silence changes the digest. */
static int setup(void **state)
{
    (void)state;
    arena = arena_new();
    assert_non_null(mkdtemp(scratch));
    assert_int_equal(mkdir(path_of("source"), 0700), 0);
    assert_int_equal(mkdir(path_of("source/tag"), 0700), 0);
    assert_int_equal(symlink(SAMPLE "/mp_rank_00_model_states.pt", path_of("source/tag/first.pt")), 0);
    assert_int_equal(symlink(SAMPLE "/mp_rank_01_model_states.pt", path_of("source/tag/second.pt")), 0);
    assert_int_equal(symlink("latest", path_of("source/newest")), 0);
    write_text("source/latest", "tag");
    write_text("source/tag/shards.json",
               "{\"type\": \"Megatron\", \"version\": 0, \"checkpoints\": [\"first.pt\", \"second.pt\"]}");
    options_parse(arena, &options,
                  arena_printf(arena, "mp=1,dtype=bf16,quant=int8,groups=2,cache_dir=%s", path_of("cache")));
    options_finish(&options);
    return 0;
}

static int teardown(void **state)
{
    (void)state;
    remove_tree(scratch);
    arena_free(arena);
    return 0;
}

static int open_descriptors(void)
{
    int count = 0;
    DIR *stream = opendir("/proc/self/fd");
    while (stream && readdir(stream))
        count++;
    if (stream)
        closedir(stream);
    return count;
}

static bool read_view(Engine *engine, uint32_t *crc, Error *error)
{
    Runtime *runtime = runtime_open(&options.runtime, error);
    if (!runtime)
        return false;
    bool read = view_digest(engine, runtime, &options.view, UINT64_MAX, crc, error);
    runtime_close(runtime);
    return read;
}

/* How one run ended, as its exit status. Sanitizers exit with lower numbers. */
typedef enum { NOT_REACHED = 100, SURVIVED, FAILED_CLEANLY, WRONG } Outcome;

typedef struct {
    FaultKind kind;
    long nth;
    Engine *engine; /* open, and not yet used */
    uint32_t expected;
} Run;

static Outcome judge_opening(const Run *run)
{
    const char *source = path_of("source");
    Error error = {0};
    fault_arm(run->kind, run->nth);
    Engine *engine = engine_open(source, &options, &error);
    bool reached = fault_disarm() >= run->nth;
    engine_close(engine);
    if (!engine)
        return *error.message ? FAILED_CLEANLY : WRONG;
    return reached ? SURVIVED : NOT_REACHED;
}

static Outcome judge_reading(const Run *run)
{
    Error error = {0};
    uint32_t crc = 0;
    remove_tree(path_of("cache"));
    fault_arm(run->kind, run->nth);
    bool read = read_view(run->engine, &crc, &error);
    bool reached = fault_disarm() >= run->nth;
    if (read ? crc != run->expected : !*error.message)
        return WRONG;
    if (!read_view(run->engine, &crc, &error) || crc != run->expected)
        return WRONG;
    return !read ? FAILED_CLEANLY : reached ? SURVIVED : NOT_REACHED;
}

/* In a child, so that every run starts from the same engine. */
static int outcome_of(Outcome (*judge)(const Run *), const Run *run)
{
    fflush(NULL);
    pid_t child = fork();
    if (child == 0) {
        int descriptors = open_descriptors();
        Outcome outcome = judge(run);
        engine_close(run->engine);
        exit(open_descriptors() == descriptors ? (int)outcome : WRONG);
    }
    int status = 0;
    assert_int_equal(waitpid(child, &status, 0), child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

static void fail_each(Outcome (*judge)(const Run *), Run run)
{
    long clean_failures = 0;
    for (run.nth = 1;; run.nth += 1 + run.nth / THINNING) {
        int outcome = outcome_of(judge, &run);
        if (outcome == NOT_REACHED)
            break;
        if (outcome != SURVIVED && outcome != FAILED_CLEANLY)
            fail_msg("when call %ld fails, the outcome is %d", run.nth, outcome);
        clean_failures += outcome == FAILED_CLEANLY;
    }
    print_message("%ld calls, %ld runs ended in an error\n", run.nth - 1, clean_failures);
    assert_true(clean_failures > 0);
}

static void fail_each_of(FaultKind kind)
{
    Error error;
    Run run = {.kind = kind, .engine = engine_open(path_of("source"), &options, &error)};
    assert_true(run.engine && read_view(run.engine, &run.expected, &error));
    engine_close(run.engine);
    run.engine = engine_open(path_of("source"), &options, &error);
    fail_each(judge_opening, run);
    fail_each(judge_reading, run);
    engine_close(run.engine);
}

static void every_allocation_may_fail(void **state)
{
    (void)state;
    fail_each_of(FAULT_ALLOCATION);
}

static void every_system_call_may_fail(void **state)
{
    (void)state;
    fail_each_of(FAULT_SYSTEM_CALL);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_allocation_may_fail),
        cmocka_unit_test(every_system_call_may_fail),
    };
    return cmocka_run_group_tests(tests, setup, teardown);
}
