#include "reshard/cache/stash.h"

#include <fcntl.h>
#include <libdeflate.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/param.h>
#include <unistd.h>

#include "reshard/cache/folder.h"
#include "reshard/cache/io.h"

typedef struct {
    bool is_there;
    uint32_t crc;
} Mark;

struct Stash {
    uint64_t size;
    pthread_mutex_t lock;
    Mark *marks; /* one for each extent; NULL while there is no file */
    int fd;
};

static atomic_uint_fast64_t open_bytes;

static void stash_free(void *stash)
{
    stash_empty(stash);
    pthread_mutex_destroy(&((Stash *)stash)->lock);
}

Stash *stash_new(Arena *arena, uint64_t size)
{
    Stash *stash = NEW(arena, Stash);
    *stash = (Stash){size, PTHREAD_MUTEX_INITIALIZER, NULL, -1};
    arena_defer(arena, stash_free, stash);
    return stash;
}

static void close_file(Stash *stash)
{
    if (stash->fd >= 0)
        close(stash->fd);
    free(stash->marks);
    stash->marks = NULL;
    stash->fd = -1;
    open_bytes -= stash->size;
}

static bool open_file(Stash *stash, const Cache *cache)
{
    SCOPED_FD int folder = folder_open(cache, true);
    uint64_t total = atomic_fetch_add(&open_bytes, stash->size) + stash->size;
    if (folder >= 0 && total <= folder_limit(cache, folder))
        stash->fd = openat(folder, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    stash->marks = stash->fd < 0 ? NULL : calloc(howmany(stash->size, EXTENT), sizeof(Mark));
    if (!stash->marks)
        close_file(stash);
    return stash->marks != NULL;
}

void stash_put(Stash *stash, Cache *cache, uint64_t index, const void *extent)
{
    size_t size = extent_size(stash->size, index);
    uint32_t crc = libdeflate_crc32(0, extent, size);
    pthread_mutex_lock(&stash->lock);
    if (stash->marks || open_file(stash, cache))
        stash->marks[index] = (Mark){write_exactly(stash->fd, extent, size, index * EXTENT), crc};
    pthread_mutex_unlock(&stash->lock);
}

/* The file is read through a descriptor of its own, so that a thread of low priority never holds the lock for
 * long. */
bool stash_get(Stash *stash, uint64_t index, void *out)
{
    size_t size = extent_size(stash->size, index);
    pthread_mutex_lock(&stash->lock);
    Mark mark = stash->marks ? stash->marks[index] : (Mark){0};
    SCOPED_FD int fd = mark.is_there ? fcntl(stash->fd, F_DUPFD_CLOEXEC, 0) : -1;
    pthread_mutex_unlock(&stash->lock);
    return fd >= 0 && read_exactly(fd, out, size, index * EXTENT) &&
           libdeflate_crc32(0, out, size) == mark.crc;
}

void stash_empty(Stash *stash)
{
    pthread_mutex_lock(&stash->lock);
    if (stash->marks)
        close_file(stash);
    pthread_mutex_unlock(&stash->lock);
}
