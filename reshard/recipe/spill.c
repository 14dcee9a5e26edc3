#include "reshard/recipe/spill.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum { BLOCK = 4096 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static int file = -1;
static uint64_t file_end;

/* After a fork two processes read the older ranges, so neither may release them. */
static atomic_uint forks;

static void count_fork(void)
{
    forks++;
}

static void leave_file_to_parent(void)
{
    file = -1;
}

static void watch_forks(void)
{
    pthread_atfork(count_fork, NULL, leave_file_to_parent);
}

static const char *spill_folder(void)
{
    const char *folder = secure_getenv("TMPDIR");
    return folder && folder[0] == '/' ? folder : "/var/tmp";
}

static bool create_file(void)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/ckptfs-XXXXXX", spill_folder());
    file = mkostemp(path, O_CLOEXEC);
    file_end = 0;
    if (file >= 0)
        unlink(path);
    return file >= 0;
}

static bool has_room(uint64_t size)
{
    struct statvfs disk;
    if (fstatvfs(file, &disk) != 0 || disk.f_blocks == 0 || size / disk.f_frsize < disk.f_bavail)
        return true;
    errno = ENOSPC;
    return false;
}

bool spill_reserve(Spill *spill, uint64_t size, Error *error)
{
    static pthread_once_t watching = PTHREAD_ONCE_INIT;
    pthread_once(&watching, watch_forks);

    pthread_mutex_lock(&lock);
    bool ok = (file >= 0 || create_file()) && has_room(size);
    if (ok) {
        *spill = (Spill){file, forks, file_end, roundup(size, BLOCK)};
        file_end += spill->size;
    } else {
        error_from_errno(error, "cannot unpack compressed data into %s (TMPDIR names another folder)",
                         spill_folder());
    }
    pthread_mutex_unlock(&lock);
    return ok;
}

void spill_release(Spill *spill)
{
    if (spill->size && spill->forks == forks)
        fallocate(spill->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)spill->offset,
                  (off_t)spill->size);
    *spill = (Spill){0};
}
