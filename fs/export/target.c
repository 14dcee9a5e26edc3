#include "fs/export/target.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>

#include "fs/base/closed.h"
#include "fs/base/file.h"
#include "fs/base/pathname.h"
#include "fs/base/scope.h"
#include "reshard/base/map.h"

/* Where a file is written until it is whole. Its writer holds a lock on it. */
typedef struct {
    char path[PATH_MAX + 32];
} Draft;

static Draft draft_of(const Item *item)
{
    const char *name = pathname_last(item->path);
    Draft draft;
    snprintf(draft.path, sizeof draft.path, "%.*s.ckptfs-%016" PRIx64, (int)(name - item->path), item->path,
             hash_bytes(name, strlen(name)));
    return draft;
}

bool target_conflict(const ExportFolder *target, const Item *item, Error *error)
{
    return error_set(
        error, EEXIST,
        "%s/%s exists and is not what this view has there, and export overwrites nothing; remove "
        "it, or export to another folder",
        target->path, item->path);
}

static bool refuse_rival(const ExportFolder *target, const Item *item, Error *error)
{
    return error_set(error, EBUSY, "another export is writing %s/%s; wait for it to end", target->path,
                     item->path);
}

static bool cannot(const char *verb, const ExportFolder *target, const Item *item, Error *error)
{
    return error_from_errno(error, "cannot %s %s/%s", verb, target->path, item->path);
}

/* Whether this process now holds the lock, where there are locks, of the file that has the draft's name. */
static bool claim(const ExportFolder *target, const Draft *draft, int fd)
{
    struct stat held;
    struct stat named;
    return (!flock(fd, LOCK_EX | LOCK_NB) || errno != EWOULDBLOCK) && !fstat(fd, &held) &&
           !fstatat(target->folder, draft->path, &named, AT_SYMLINK_NOFOLLOW) && held.st_ino == named.st_ino;
}

bool target_clear_draft(const ExportFolder *target, const Item *item, Error *error)
{
    Draft draft = draft_of(item);
    /* NFS locks only what is open for writing. */
    SCOPED(fd) int fd = openat(target->folder, draft.path, O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0)
        return errno == ENOENT || cannot("resume", target, item, error);
    if (!claim(target, &draft, fd))
        return refuse_rival(target, item, error);
    return !unlinkat(target->folder, draft.path, 0) || cannot("resume", target, item, error);
}

uint64_t target_bytes_to_write(const ExportFolder *target, const Item *item)
{
    /* In the order of a writer's rename, so that one of the two is seen. */
    struct stat found;
    if (fstatat(target->folder, draft_of(item).path, &found, 0) &&
        fstatat(target->folder, item->path, &found, 0))
        found.st_size = 0;
    return found.st_size < item->stat.st_size ? (uint64_t)(item->stat.st_size - found.st_size) : 0;
}

bool target_link(const ExportFolder *target, const Item *item)
{
    struct stat original;
    return !fstatat(target->folder, item->original->path, &original, AT_SYMLINK_NOFOLLOW) &&
           !closed_is_wider(&original, &item->stat, R_OK) &&
           !linkat(target->folder, item->original->path, target->folder, item->path, 0);
}

bool target_is_linked(const ExportFolder *target, const Item *item)
{
    struct stat original;
    struct stat link;
    return item->original && !fstatat(target->folder, item->original->path, &original, AT_SYMLINK_NOFOLLOW) &&
           !fstatat(target->folder, item->path, &link, AT_SYMLINK_NOFOLLOW) &&
           original.st_ino == link.st_ino && original.st_dev == link.st_dev;
}

static bool begin_writing(void *context, Visit *visit, Error *error)
{
    const ExportFolder *target = context;
    const Item *item = visit->item;
    Draft draft = draft_of(item);
    visit->fd =
        openat(target->folder, draft.path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, closed_mode(&item->stat));
    if (visit->fd < 0 && errno != EEXIST)
        return cannot("create", target, item, error);
    if (visit->fd < 0 || !claim(target, &draft, visit->fd))
        return refuse_rival(target, item, error);
    closed_give_group(visit->fd, &item->stat, target->umask);
    return true;
}

static bool write_range(void *context, const Visit *visit, uint64_t offset, size_t size, Error *error)
{
    const ExportFolder *target = context;
    if (!file_write_range(target->runtime, visit->entry, offset, size, visit->fd, visit->item->path, error))
        return false;
    /* The disk works while the next range is made, and leaves little for fsync() to wait for. */
    sync_file_range(visit->fd, (off_t)offset, (off_t)size, SYNC_FILE_RANGE_WRITE);
    return true;
}

static bool finish_writing(void *context, const Visit *visit, Error *error)
{
    const ExportFolder *target = context;
    const Item *item = visit->item;
    if (fsync(visit->fd))
        return cannot("write", target, item, error);
    if (!file_publish(target->folder, draft_of(item).path, target->folder, item->path))
        return true;
    return errno == EEXIST ? target_conflict(target, item, error) : cannot("create", target, item, error);
}

static void abandon_writing(void *context, const Visit *visit)
{
    const ExportFolder *target = context;
    unlinkat(target->folder, draft_of(visit->item).path, 0);
}

const Visitor target_writer = {"writing", begin_writing, write_range, finish_writing, abandon_writing};

static bool begin_checking(void *context, Visit *visit, Error *error)
{
    const ExportFolder *target = context;
    visit->fd = openat(target->folder, visit->item->path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    return visit->fd >= 0 || cannot("read", target, visit->item, error);
}

/* Sizes and times cannot tell this view's file from another's: fp16 and bf16 shards agree in both. */
static bool check_range(void *context, const Visit *visit, uint64_t offset, size_t size, Error *error)
{
    const ExportFolder *target = context;
    char *found = malloc(2 * size);
    if (!found)
        return error_set(error, ENOMEM, "out of memory");
    char *expected = found + size;
    ssize_t got = pread(visit->fd, found, size, (off_t)offset);
    bool same = (got >= 0 || cannot("read", target, visit->item, error)) &&
                recipe_copy(target->runtime, &visit->entry->content, offset, size, expected, error) &&
                (((size_t)got == size && !memcmp(found, expected, size)) ||
                 target_conflict(target, visit->item, error));
    free(found);
    return same;
}

const Visitor target_checker = {.verb = "checking", .begin = begin_checking, .range = check_range};
