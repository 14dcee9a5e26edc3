/* Keeping the cache within its limit.
 *
 * A small file, the ledger, holds the sum of all sizes, and its lock orders the writers of all processes. The
 * sum can only be too high, and is replaced by a true count whenever it reaches the limit. A file's mtime is
 * its last use.
 */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "reshard/base/clock.h"
#include "reshard/cache/folder.h"
#include "reshard/cache/io.h"

#define LEDGER "ledger"

typedef struct {
    uint64_t bytes;
    uint64_t inverse; /* ~bytes */
} Ledger;

typedef struct {
    char name[CACHE_NAME_SIZE];
    uint64_t size;
    struct timespec used;
} File;

typedef struct {
    File *files;
    size_t count;
    size_t capacity;
    uint64_t bytes;
} Listing;

static bool add_file(Listing *listing, int folder, const char *name)
{
    struct stat status;
    if (strlen(name) >= CACHE_NAME_SIZE || strcmp(name, LEDGER) == 0 ||
        fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW) != 0 || S_ISDIR(status.st_mode))
        return true;
    if (listing->count == listing->capacity) {
        listing->capacity = 2 * listing->capacity + 64;
        File *files = reallocarray(listing->files, listing->capacity, sizeof *files);
        if (!files)
            return false;
        listing->files = files;
    }
    File *file = &listing->files[listing->count++];
    *file = (File){.size = (uint64_t)status.st_size, .used = status.st_mtim};
    memcpy(file->name, name, strlen(name) + 1);
    listing->bytes += file->size;
    return true;
}

/* The caller frees the files, also after a failure. */
static bool list_files(int folder, Listing *listing)
{
    int own = openat(folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *stream = own >= 0 ? fdopendir(own) : NULL;
    if (!stream) {
        close_scoped(&own);
        return false;
    }
    bool ok = true;
    for (struct dirent *entry; ok && (entry = readdir(stream));)
        ok = add_file(listing, folder, entry->d_name);
    closedir(stream);
    return ok;
}

static int by_last_use(const void *left, const void *right)
{
    return time_compare(((const File *)left)->used, ((const File *)right)->used);
}

static bool is_draft(const File *file)
{
    return strncmp(file->name, DRAFT_PREFIX, strlen(DRAFT_PREFIX)) == 0;
}

/* A draft is locked for as long as its writer lives. */
static bool is_abandoned(int folder, const File *draft)
{
    SCOPED_FD int fd = folder_open_file(folder, draft->name, O_RDWR);
    return fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) == 0;
}

static void remove_file(Listing *listing, int folder, const File *file)
{
    if (unlinkat(folder, file->name, 0) == 0 || errno == ENOENT)
        listing->bytes -= file->size;
}

/* If more than `most` bytes are there, goes down to `goal`. Stores how many are left. */
static bool sweep(int folder, uint64_t most, uint64_t goal, uint64_t *left)
{
    Listing listing = {0};
    bool ok = list_files(folder, &listing);
    for (size_t i = 0; ok && i < listing.count; i++)
        if (is_draft(&listing.files[i]) && is_abandoned(folder, &listing.files[i]))
            remove_file(&listing, folder, &listing.files[i]);
    if (ok && listing.files && listing.bytes > most) {
        qsort(listing.files, listing.count, sizeof(File), by_last_use);
        for (size_t i = 0; i < listing.count && listing.bytes > goal; i++)
            if (!is_draft(&listing.files[i]))
                remove_file(&listing, folder, &listing.files[i]);
    }
    *left = listing.bytes;
    free(listing.files);
    return ok;
}

static int lock_ledger(int folder)
{
    int fd = folder_open_file(folder, LEDGER, O_RDWR | O_CREAT);
    while (fd >= 0 && flock(fd, LOCK_EX) != 0) {
        if (errno != EINTR) {
            close_scoped(&fd);
            return -1;
        }
    }
    return fd;
}

static bool write_ledger(int fd, uint64_t bytes)
{
    return write_exactly(fd, &(Ledger){bytes, ~bytes}, sizeof(Ledger), 0);
}

uint64_t folder_limit(const Cache *cache, int folder)
{
    struct statvfs disk;
    if (cache->limit || fstatvfs(folder, &disk) != 0)
        return cache->limit;
    return (uint64_t)disk.f_blocks / 10 * disk.f_frsize;
}

static bool book(Cache *cache, int folder, int fd, uint64_t size)
{
    uint64_t limit = folder_limit(cache, folder);
    if (size > limit) {
        errno = EFBIG;
        return false;
    }
    uint64_t most = limit - size;
    Ledger ledger;
    bool believed =
        cache->counted && read_exactly(fd, &ledger, sizeof ledger, 0) && ledger.inverse == ~ledger.bytes;
    /* Freeing a little more than is needed keeps a full cache from being listed for every write. */
    if ((!believed || ledger.bytes > most) && !sweep(folder, most, most - most / 16, &ledger.bytes))
        return false;
    cache->counted = true;
    if (ledger.bytes > most) {
        errno = EFBIG;
        return false;
    }
    return write_ledger(fd, ledger.bytes + size);
}

int folder_reserve(Cache *cache, int folder, uint64_t size)
{
    int fd = lock_ledger(folder);
    if (fd < 0 || book(cache, folder, fd, size))
        return fd;
    close_scoped(&fd);
    return -1;
}

bool cache_usage(Cache *cache, CacheUsage *usage, Error *error)
{
    *usage = (CacheUsage){.limit = cache->limit};
    SCOPED_FD int folder = folder_open(cache, false);
    if (folder < 0)
        return errno == ENOENT || error_from_errno(error, "cannot open the cache in %s", cache->path);
    Listing listing = {0};
    bool ok =
        list_files(folder, &listing) || error_from_errno(error, "cannot list the cache in %s", cache->path);
    *usage = (CacheUsage){listing.bytes, listing.count, folder_limit(cache, folder)};
    free(listing.files);
    return ok;
}

bool cache_prune(Cache *cache, uint64_t bytes, Error *error)
{
    SCOPED_FD int folder = folder_open(cache, false);
    if (folder < 0)
        return errno == ENOENT || error_from_errno(error, "cannot open the cache in %s", cache->path);
    SCOPED_FD int fd = lock_ledger(folder);
    uint64_t left;
    return (fd >= 0 && sweep(folder, bytes, bytes, &left) && write_ledger(fd, left)) ||
           error_from_errno(error, "cannot prune the cache in %s", cache->path);
}
