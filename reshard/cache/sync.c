#include "reshard/cache/sync.h"

#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

#include "reshard/cache/folder.h"
#include "reshard/cache/io.h"

/* File by file, since syncfs() would also wait for every other writer of the disk. */
static bool sync_files(DIR *listing)
{
    for (const struct dirent *entry; (entry = readdir(listing));) {
        SCOPED_FD int file = folder_open_file(dirfd(listing), entry->d_name, O_RDONLY);
        if (file >= 0 && fsync(file) != 0)
            return false;
    }
    return fsync(dirfd(listing)) == 0;
}

bool cache_sync(const char *folder, Error *error)
{
    Cache *cache = cache_open(folder, 0, error);
    if (!cache)
        return false;
    DIR *listing = opendir(cache->path);
    bool synced = !listing || sync_files(listing) || error_from_errno(error, "cannot write %s", cache->path);
    if (listing)
        closedir(listing);
    cache_close(cache);
    return synced;
}
