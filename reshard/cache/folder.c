#include "reshard/cache/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "reshard/base/log.h"
#include "reshard/cache/io.h"
#include "reshard/cache/store.h"

static bool fits(int length, Error *error)
{
    return length < PATH_MAX ||
           error_set(error, ENAMETOOLONG, "the cache folder's path is too long; see cache_dir=");
}

bool cache_default_folder(char folder[PATH_MAX], Error *error)
{
    const char *caches = getenv("XDG_CACHE_HOME");
    const char *home = getenv("HOME");
    if (geteuid() == 0)
        return fits(snprintf(folder, PATH_MAX, "/var/cache/ckptfs"), error);
    if (caches && caches[0] == '/')
        return fits(snprintf(folder, PATH_MAX, "%s/ckptfs", caches), error);
    if (home && home[0] == '/')
        return fits(snprintf(folder, PATH_MAX, "%s/.cache/ckptfs", home), error);
    return error_set(error, ENOENT, "there is no home folder for the cache; name one with cache_dir=");
}

Cache *cache_open(const char *folder, uint64_t limit, Error *error)
{
    char usual[PATH_MAX];
    if (!folder && !cache_default_folder(usual, error))
        return NULL;
    Cache *cache = calloc(1, sizeof *cache);
    if (!cache) {
        error_set(error, ENOMEM, "out of memory");
        return NULL;
    }
    cache->limit = limit;
    if (fits(snprintf(cache->path, PATH_MAX, "%s/" CACHE_FORMAT "-%u", folder ? folder : usual, geteuid()),
             error))
        return cache;
    free(cache);
    return NULL;
}

void cache_close(Cache *cache)
{
    free(cache);
}

static bool make_folders(const char *path)
{
    char partial[PATH_MAX];
    for (const char *end = path; *end;) {
        end = strchrnul(end + 1, '/');
        snprintf(partial, sizeof partial, "%.*s", (int)(end - path), path);
        if (access(partial, F_OK) != 0 && mkdir(partial, 0700) != 0 && errno != EEXIST)
            return false;
    }
    return true;
}

static int reject(int fd, int cause)
{
    close(fd);
    errno = cause;
    return -1;
}

int folder_open(const Cache *cache, bool create)
{
    int flags = O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC;
    int folder = open(cache->path, flags);
    if (folder < 0 && errno == ENOENT && create && make_folders(cache->path))
        folder = open(cache->path, flags);
    struct stat status;
    /* Checksums catch accidents, not forgeries, so a folder that others can reach is not believed. */
    if (folder >= 0 && (fstat(folder, &status) != 0 || status.st_uid != geteuid() || (status.st_mode & 077)))
        return reject(folder, EPERM);
    return folder;
}

int folder_open_file(int folder, const char *name, int flags)
{
    int fd = openat(folder, name, flags | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC, 0600);
    struct stat status;
    if (fd >= 0 && (fstat(fd, &status) != 0 || !S_ISREG(status.st_mode)))
        return reject(fd, EINVAL);
    return fd;
}

bool folder_report_failure(const Cache *cache)
{
    if (errno == EFBIG)
        return false;
    Error error;
    if (errno == EPERM)
        error_set(&error, errno, "not caching in %s: it must be this user's own folder, of mode 700",
                  cache->path);
    else
        error_from_errno(&error, "not caching in %s", cache->path);
    log_notice("%s; reads go on without it (see cache_dir= and cache=off)", error.message);
    return false;
}

bool cache_is_writable(Cache *cache)
{
    SCOPED_FD int folder = folder_open(cache, true);
    return (folder >= 0 && faccessat(folder, ".", W_OK, AT_EACCESS) == 0) || folder_report_failure(cache);
}
