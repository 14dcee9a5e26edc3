#include "tests/recipe/fixture.h"

#include <fcntl.h>
#include <ftw.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>
#include <zlib.h>

Arena *arena;
Runtime *runtime;
Error error;

static char *folder;
static atomic_int holds;
static uint64_t random_state;

int fixture_setup(void **state)
{
    (void)state;
    arena = arena_new();
    folder = mkdtemp(arena_strdup(arena, "/tmp/ckptfs-test-XXXXXX"));
    seed_random(1);
    restart((RuntimeOptions){.cache = CACHE_OFF});
    return folder ? 0 : -1;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status;
    (void)type;
    (void)place;
    return remove(path);
}

int fixture_teardown(void **state)
{
    (void)state;
    runtime_close(runtime);
    runtime = NULL;
    int result = nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    arena_free(arena);
    return result || holds ? -1 : 0;
}

void restart(RuntimeOptions options)
{
    runtime_close(runtime);
    options.device = "cpu";
    options.cache_dir = path_of("cache");
    runtime = runtime_open(&options, &error);
    assert_non_null(runtime);
    stats = (Stats){0};
}

void seed_random(uint64_t seed)
{
    random_state = seed;
}

uint64_t random_below(uint64_t bound)
{
    random_state = random_state * 6364136223846793005U + 1442695040888963407U;
    return (random_state >> 24) % bound;
}

char *random_bytes(size_t size)
{
    char *bytes = arena_alloc(arena, size + 4, 1);
    for (size_t at = 0; at < size; at += 4)
        memcpy(bytes + at, &(uint32_t){random_below(UINT32_MAX) & 0xbfbfbfbf}, 4);
    return bytes;
}

const char *path_of(const char *name)
{
    return arena_printf(arena, "%s/%s", folder, name);
}

void write_file(const char *name, const void *bytes, size_t size)
{
    int fd = open(path_of(name), O_WRONLY | O_CREAT, 0600);
    assert_int_equal(write(fd, bytes, size), size);
    close(fd);
}

const Recipe *open_file(const char *name)
{
    return recipe_source(arena, source_open(arena, path_of(name), name));
}

const Recipe *file_of(const char *name, const void *bytes, size_t size)
{
    write_file(name, bytes, size);
    return open_file(name);
}

uint32_t crc_of(const void *bytes, size_t size)
{
    return (uint32_t)crc32(0, bytes, (uInt)size);
}

const Recipe *deflated(const void *bytes, size_t size)
{
    uLongf length = compressBound(size);
    Bytef *wrapped = arena_alloc(arena, length, 1);
    assert_int_equal(compress2(wrapped, &length, bytes, size, 1), Z_OK);
    return recipe_literal(arena, wrapped + 2, length - 6); /* without zlib's header and trailer */
}

static void retain(void *owner)
{
    ++*(atomic_int *)owner;
}

static void release(void *owner)
{
    --*(atomic_int *)owner;
}

Readable readable(const Recipe *recipe)
{
    return (Readable){recipe, &holds, retain, release};
}

static bool copy_pieces(void *context, const struct iovec *pieces, int count, Error *failure)
{
    (void)failure;
    char **out = context;
    for (int i = 0; i < count; i++)
        *out = mempcpy(*out, pieces[i].iov_base, pieces[i].iov_len);
    return true;
}

bool try_read(const Recipe *recipe, uint64_t offset, size_t size, void *out, Error *failure)
{
    Readable what = readable(recipe);
    char *end = out;
    for (size_t done = 0; done < size; done += MIB)
        if (!recipe_read(runtime, &what, offset + done, MIN(MIB, size - done), copy_pieces, (void *)&end,
                         failure))
            return false;
    return end == (char *)out + size;
}

void assert_reads(const Recipe *recipe, uint64_t offset, size_t size, const void *expected)
{
    char *found = malloc(size + 1);
    bool ok = try_read(recipe, offset, size, found, &error);
    bool equal = ok && memcmp(found, expected, size) == 0;
    free(found);
    if (!equal)
        fail_msg("%zu bytes at %ju: %s", size, (uintmax_t)offset, ok ? "wrong bytes" : error.message);
}

void assert_read_fails(const Recipe *recipe, uint64_t offset, size_t size, int code, const char *words)
{
    assert_false(try_read(recipe, offset, size, arena_alloc(arena, size, 1), &error));
    assert_int_equal(error.code, code);
    if (!strstr(error.message, words))
        fail_msg("\"%s\" lacks \"%s\"", error.message, words);
}

void run_threads(int count, void *(*work)(void *), void *argument)
{
    pthread_t *threads = NEW_ARRAY(arena, pthread_t, count);
    for (int i = 0; i < count; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, work, argument), 0);
    for (int i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
}

int holds_outstanding(void)
{
    return holds;
}
