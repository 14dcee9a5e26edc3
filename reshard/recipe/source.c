#include "reshard/recipe/source.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#include "reshard/base/clock.h"
#include "reshard/base/map.h"
#include "reshard/base/path.h"
#include "reshard/cache/io.h"

enum {
    OPEN_FLAGS = O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK,
    SHORT_STEP = 128 << 10, /* a device's read-ahead, by default */
    LONG_STEP = 1 << 20,
    FINE_TICK_MS = 20,
    COARSE_TICK_MS = 2000,
};

struct Source {
    const char *path;
    const char *name;
    struct stat stat;
    Identity identity;
    Mapping *mapping;
    int fd; /* -1 past the budget: then the mapping holds the file, and it is checked by path */
    bool settled;
    atomic_bool changed;
};

static atomic_long spare_descriptors;

/* Sources get half of the descriptors; the rest is for the cache, saved files and the mount. */
static void set_descriptor_budget(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0)
        return;
    struct rlimit raised = {limit.rlim_max, limit.rlim_max};
    if (setrlimit(RLIMIT_NOFILE, &raised) == 0)
        limit = raised;
    spare_descriptors = limit.rlim_cur > (1 << 20) ? 1 << 19 : (long)limit.rlim_cur / 2;
}

static void close_descriptor(Source *source)
{
    if (source->fd < 0)
        return;
    close(source->fd);
    source->fd = -1;
    spare_descriptors++;
}

static void source_close(void *argument)
{
    Source *source = argument;
    mapping_close(source->mapping);
    close_descriptor(source);
}

static void require_regular(const Source *source)
{
    if (!S_ISREG(source->stat.st_mode))
        refuse("%s is %s, not a regular file", source->name,
               S_ISDIR(source->stat.st_mode) ? "a folder" : "a pipe, socket or device");
}

static bool settle(struct timespec changed)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    double age_ms =
        ((double)now.tv_sec - (double)changed.tv_sec) * 1e3 + (double)(now.tv_nsec - changed.tv_nsec) / 1e6;
    double wait_ms = (changed.tv_nsec ? FINE_TICK_MS : COARSE_TICK_MS) - age_ms;
    if (wait_ms <= 0 || wait_ms > 2 * FINE_TICK_MS)
        return wait_ms <= 0;
    return nanosleep(&(struct timespec){0, (long)(wait_ms * 1e6)}, NULL) == 0;
}

/* A fault in a mapping starts read-ahead on its open file. From then on, a busy FUSE source takes prefetches
 * on that file for guesses, and drops them. So they get an open file of their own, if one can be had. */
static void open_apart_from_mapping(Source *source)
{
    int fd = open(alias_of(source->fd).path, OPEN_FLAGS);
    if (fd < 0)
        return;
    posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);
    close(source->fd);
    source->fd = fd;
}

Source *source_open(Arena *arena, const char *path, const char *name)
{
    static pthread_once_t budget_set = PTHREAD_ONCE_INIT;
    pthread_once(&budget_set, set_descriptor_budget);

    Source *source = NEW(arena, Source);
    source->path = arena_strdup(arena, path);
    source->name = arena_strdup(arena, name);
    source->fd = -1;
    arena_defer(arena, source_close, source);

    /* Merely opening a device can have effects, so look first; then look again at what was opened. */
    if (stat(path, &source->stat) != 0)
        refuse_errno("cannot open %s", name);
    require_regular(source);
    source->fd = open(path, OPEN_FLAGS);
    if (source->fd < 0)
        refuse_errno("cannot open %s", name);
    bool within_budget = spare_descriptors-- > 0;
    if (fstat(source->fd, &source->stat) != 0)
        refuse_errno("cannot examine %s", name);
    require_regular(source);
    source->identity = identity_of(source->fd, path, &source->stat);
    /* Parsers ask for what they need. Once Linux guesses too, a busy FUSE source drops small prefetches. */
    posix_fadvise(source->fd, 0, 0, POSIX_FADV_RANDOM);

    if (source->stat.st_size > 0) {
        source->mapping = mapping_open(source->fd, (size_t)source->stat.st_size);
        if (!source->mapping)
            refuse_errno("cannot map %s into memory", name);
        if (within_budget && source->stat.st_size > LONG_STEP)
            open_apart_from_mapping(source);
    }
    if (!within_budget)
        close_descriptor(source);
    source->settled = settle(source->stat.st_ctim);
    return source;
}

const char *source_name(const Source *source)
{
    return source->name;
}

const char *source_path(const Source *source)
{
    return source->path;
}

const struct stat *source_stat(const Source *source)
{
    return &source->stat;
}

const Identity *source_identity(const Source *source)
{
    return &source->identity;
}

static uint64_t fingerprint_of(const struct stat *file, uint64_t place)
{
    uint64_t facts[] = {place,
                        file->st_ino,
                        file->st_size,
                        file->st_mtim.tv_sec,
                        file->st_mtim.tv_nsec,
                        file->st_ctim.tv_sec,
                        file->st_ctim.tv_nsec};
    return hash_bytes(facts, sizeof facts);
}

uint64_t source_fingerprint(const Source *source)
{
    return fingerprint_of(&source->stat, source->identity.place);
}

static uint64_t generation_of(const struct stat *file, uint64_t place)
{
    const uint64_t version[] = {file->st_dev, fingerprint_of(file, place)};
    return hash_bytes(version, sizeof version);
}

uint64_t source_generation(const Source *source)
{
    return generation_of(&source->stat, source->identity.place);
}

SourceMark source_mark(Arena *arena, const Source *source)
{
    return (SourceMark){arena_strdup(arena, source->path), source_generation(source),
                        source->identity.place != 0};
}

/* With no file held open, another file system may have been mounted in its place. */
bool mark_is_current(const SourceMark *mark)
{
    struct stat now;
    if (!mark->has_place)
        return !stat(mark->path, &now) && generation_of(&now, 0) == mark->generation;
    SCOPED_FD int fd = open(mark->path, O_PATH | O_CLOEXEC);
    return fd >= 0 && !fstat(fd, &now) &&
           generation_of(&now, identity_of(fd, mark->path, &now).place) == mark->generation;
}

Mapping *source_mapping(const Source *source)
{
    return source->mapping;
}

/* Only ctime betrays a writer who restores mtime; but making or removing a link moves it too. */
static bool same_content(const struct stat *then, const struct stat *now)
{
    return then->st_dev == now->st_dev && then->st_ino == now->st_ino && then->st_size == now->st_size &&
           time_equal(then->st_mtim, now->st_mtim) &&
           (time_equal(then->st_ctim, now->st_ctim) || then->st_nlink != now->st_nlink);
}

static bool is_broken(const Source *source)
{
    return source->mapping && mapping_is_broken(source->mapping);
}

bool source_is_current(const Source *source)
{
    struct stat now;
    return !source->changed && !is_broken(source) && stat(source->path, &now) == 0 &&
           same_content(&source->stat, &now) && time_equal(source->stat.st_ctim, now.st_ctim);
}

static bool report_change(Source *source, Error *error)
{
    source->changed = true;
    return error_set(error, ESTALE, "%s changed while it was in use; open the file again", source->name);
}

bool source_check(Source *source, Error *error)
{
    struct stat now;
    bool found = (source->fd >= 0 ? fstat(source->fd, &now) : stat(source->path, &now)) == 0;
    if (!found && errno != ENOENT && errno != ENOTDIR)
        return error_from_errno(error, "cannot examine %s", source->name);
    if (!found || source->changed || !same_content(&source->stat, &now))
        return report_change(source, error);
    if (is_broken(source))
        return error_set(error, EIO, "storage failed to deliver part of %s; check it and open the file again",
                         source->name);
    return true;
}

static int reopen(Source *source, Error *error)
{
    if (!source_check(source, error))
        return -1;
    int fd = open(source->path, OPEN_FLAGS);
    if (fd < 0)
        error_from_errno(error, "cannot open %s", source->name);
    return fd;
}

bool source_read(Source *source, uint64_t offset, size_t size, void *out, Error *error)
{
    SCOPED_FD int reopened = source->fd < 0 ? reopen(source, error) : -1;
    int fd = source->fd < 0 ? reopened : source->fd;
    if (fd < 0)
        return false;
    return read_exactly(fd, out, size, offset) || error_from_errno(error, "cannot read %s", source->name);
}

static void advise(const Source *source, uint64_t at, uint64_t end, uint64_t step)
{
    for (; at < end; at += step) {
        uint64_t size = MIN(end - at, step);
        if (source->fd >= 0)
            posix_fadvise(source->fd, (off_t)at, (off_t)size, POSIX_FADV_WILLNEED);
        else
            madvise((char *)mapping_bytes(source->mapping) + at, size, MADV_WILLNEED);
    }
}

bool source_is_cached(const Source *source, uint64_t offset)
{
    char byte;
    return source->fd >= 0 &&
           preadv2(source->fd, &(struct iovec){&byte, 1}, 1, (off_t)offset, RWF_NOWAIT) == 1;
}

/* Linux cuts a request down to the device's read-ahead. Long ones are tried first; the short ones fetch what
 * is left. It looks up every page of a request, so a step whose middle is cached already is left out. */
void source_prefetch(const Source *source, uint64_t offset, uint64_t size)
{
    uint64_t end = offset + size;
    for (uint64_t at = offset - offset % (uint64_t)getpagesize(); at < end; at += LONG_STEP) {
        uint64_t step = MIN(end - at, LONG_STEP);
        if (step > SHORT_STEP && source_is_cached(source, at + step / 2))
            continue;
        if (step > SHORT_STEP)
            advise(source, at, at + step, LONG_STEP);
        advise(source, at, at + step, SHORT_STEP);
    }
}

void source_populate(const Source *source, uint64_t offset, uint64_t size)
{
#ifdef MADV_POPULATE_READ
    uint64_t skew = offset % (uint64_t)getpagesize();
    if (!madvise((char *)mapping_bytes(source->mapping) + offset - skew, skew + size, MADV_POPULATE_READ) ||
        errno != EINVAL)
        return;
#endif
    source_prefetch(source, offset, size); /* before Linux 5.14 */
}

bool source_is_settled(const Source *source)
{
    return source->settled;
}
