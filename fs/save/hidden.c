/* A record is:  NUL  kind  path  newline  NUL
 * One that a crash or a full disk cut short lacks its newline when the next one's NUL ends it, and is
 * ignored.
 */
#include "fs/save/hidden.h"

#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>

#include "fs/base/file.h"
#include "fs/base/scope.h"
#include "reshard/base/map.h"

enum { MAX_FILE_SIZE = 64 << 20, OPEN_FLAGS = O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC };

struct Hidden {
    int folder;
    pthread_mutex_t lock;
    Arena *arena;
    Map records; /* by kind and path */
    off_t known; /* how much of the file they cover */
};

/* A stretch of the file that starts between records. */
typedef struct {
    Hidden *hidden;
    char *text;
    off_t start;
    size_t size;
} Stretch;

Hidden *hidden_new(int folder)
{
    Hidden *hidden = calloc(1, sizeof *hidden);
    Arena *arena = arena_new();
    if (!hidden || !arena) {
        free(hidden);
        arena_free(arena);
        return NULL;
    }
    *hidden = (Hidden){.folder = folder, .lock = PTHREAD_MUTEX_INITIALIZER, .arena = arena};
    return hidden;
}

void hidden_free(Hidden *hidden)
{
    if (hidden)
        arena_free(hidden->arena);
    free(hidden);
}

static void take_in(void *argument)
{
    Stretch *stretch = argument;
    Hidden *hidden = stretch->hidden;
    const char *record = stretch->text;
    for (const char *end; (end = memchr(record, 0, stretch->size - (size_t)(record - stretch->text)));
         record = end + 1)
        if (end > record && end[-1] == '\n')
            *map_place(hidden->arena, &hidden->records, record, (size_t)(end - 1 - record)) = hidden;
    off_t covered = stretch->start + (record - stretch->text);
    hidden->known = covered > hidden->known ? covered : hidden->known;
}

static bool check_file(int fd, struct stat *file, Error *error)
{
    if (fd < 0 || fstat(fd, file))
        return error_from_errno(error, "cannot open " HIDDEN_FILE " in the save folder");
    if (S_ISREG(file->st_mode) && file->st_nlink == 1 && file->st_size <= MAX_FILE_SIZE)
        return true;
    return error_set(error, EIO,
                     HIDDEN_FILE
                     " in the save folder, the list of what was removed from the source, is not a "
                     "plain file of at most %d MiB with one name; move it away",
                     MAX_FILE_SIZE >> 20);
}

bool hidden_refresh(Hidden *hidden, Error *error)
{
    SCOPED(fd) int fd = openat(hidden->folder, HIDDEN_FILE, O_RDONLY | OPEN_FLAGS);
    if (fd < 0 && errno == ENOENT)
        return true;
    struct stat file = {0};
    if (!check_file(fd, &file, error))
        return false;
    pthread_mutex_lock(&hidden->lock);
    Stretch stretch = {.hidden = hidden, .start = hidden->known};
    pthread_mutex_unlock(&hidden->lock);
    if (file.st_size <= stretch.start)
        return true;

    stretch.size = (size_t)(file.st_size - stretch.start);
    stretch.text = malloc(stretch.size);
    ssize_t got = stretch.text ? pread(fd, stretch.text, stretch.size, stretch.start) : -1;
    bool taken = got >= 0 || error_from_errno(error, "cannot read " HIDDEN_FILE " in the save folder");
    if (got > 0) {
        stretch.size = (size_t)got;
        pthread_mutex_lock(&hidden->lock);
        taken = attempt(take_in, &stretch, error);
        pthread_mutex_unlock(&hidden->lock);
    }
    free(stretch.text);
    return taken;
}

bool hidden_has(Hidden *hidden, Hiding what, const char *path)
{
    char key[PATH_MAX + 1];
    size_t length = (size_t)snprintf(key, sizeof key, "%c%s", what, path);
    pthread_mutex_lock(&hidden->lock);
    bool found = map_find(&hidden->records, key, length);
    for (size_t i = 1; what == HIDE_PATH && !found && i < length; i++)
        found = key[i] == '/' && map_find(&hidden->records, key, i);
    pthread_mutex_unlock(&hidden->lock);
    return found;
}

bool hidden_add(Hidden *hidden, Hiding what, const char *path, Error *error)
{
    if (hidden_has(hidden, what, path))
        return true;
    SCOPED(fd) int fd = openat(hidden->folder, HIDDEN_FILE, O_WRONLY | O_CREAT | O_APPEND | OPEN_FLAGS, 0600);
    struct stat file = {0};
    if (!check_file(fd, &file, error))
        return false;
    char record[PATH_MAX + 4];
    ssize_t size = snprintf(record, sizeof record, "%c%c%s\n", '\0', what, path) + 1;
    flock(fd, LOCK_EX); /* appending alone is atomic on a local disk, but not on NFS */
    errno = ENOSPC;     /* what a short write means */
    if (file.st_size + size > MAX_FILE_SIZE || write(fd, record, (size_t)size) != size || fdatasync(fd) ||
        (!file.st_size && file_sync_folder(hidden->folder)))
        return error_from_errno(error, "cannot note the removal of %s in the save folder", path);
    return hidden_refresh(hidden, error);
}
