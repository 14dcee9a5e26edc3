#include "reshard/store/json_names.h"

#include <dirent.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>

#include "reshard/base/clock.h"

enum { SMALL_FOLDER = 64, KEPT_FOLDERS = 8 };

typedef struct {
    int64_t device, inode, changed[2];
    int64_t second; /* in which it was listed */
} Version;

typedef struct {
    Version version;
    size_t size;
    char names[4096]; /* each followed by a NUL */
} Kept;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Kept kept[KEPT_FOLDERS];
static size_t oldest;

static bool recall(Kept *wanted)
{
    bool found = false;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < KEPT_FOLDERS && !found; i++)
        if ((found = !memcmp(&kept[i].version, &wanted->version, sizeof(Version))))
            *wanted = kept[i];
    pthread_mutex_unlock(&lock);
    return found;
}

static void keep(Kept *answer, const Buffer *names)
{
    if (names->count > sizeof answer->names)
        return;
    if ((answer->size = names->count))
        memcpy(answer->names, names->items, names->count);
    pthread_mutex_lock(&lock);
    kept[oldest++ % KEPT_FOLDERS] = *answer;
    pthread_mutex_unlock(&lock);
}

static void close_folder(void *stream)
{
    closedir(stream);
}

/* Returns how many names of any kind there are. */
static size_t list(Arena *arena, const char *path, Buffer *names)
{
    Arena *scratch = arena_child(arena);
    DIR *stream = opendir(path);
    if (!stream && errno == EACCES)
        return 0;
    if (!stream)
        refuse_errno("cannot list %s", path);
    arena_defer(scratch, close_folder, stream);
    size_t count = 0;
    for (const struct dirent *entry; (errno = 0, entry = readdir(stream)); count++) {
        const char *suffix = strrchr(entry->d_name, '.');
        if (suffix && !strcmp(suffix, ".json"))
            buffer_append(arena, names, entry->d_name, strlen(entry->d_name) + 1);
    }
    if (errno)
        refuse_errno("cannot list %s", path);
    arena_clear(scratch);
    return count;
}

static int by_name(const void *a, const void *b)
{
    return strverscmp(*(const char *const *)a, *(const char *const *)b);
}

Strings json_names(Arena *arena, const Resolved *folder)
{
    const struct stat *stat = &folder->stat;
    Kept answer = {.version = {(int64_t)stat->st_dev,
                               (int64_t)stat->st_ino,
                               {stat->st_ctim.tv_sec, stat->st_ctim.tv_nsec},
                               clock_milliseconds() / 1000}};
    Buffer joined = {0};
    if (recall(&answer))
        buffer_append(arena, &joined, answer.names, answer.size);
    else if (list(arena, folder->path, &joined) > SMALL_FOLDER)
        keep(&answer, &joined);

    Strings names = {0};
    for (size_t at = 0; at < joined.count; at += strlen(joined.items + at) + 1)
        PUSH(arena, names, joined.items + at);
    if (names.count)
        qsort((void *)names.items, names.count, sizeof *names.items, by_name);
    return names;
}
