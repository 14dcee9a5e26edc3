#include "fs/mount/control.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "fs/base/fail.h"
#include "reshard/base/log.h"

static char *stats_text(const Mount *mount)
{
    char *text;
    int length = asprintf(&text,
                          "{\n"
                          "  \"bytes_served\": %" PRIuFAST64 ",\n"
                          "  \"bytes_computed\": %" PRIuFAST64 ",\n"
                          "  \"bytes_hashed\": %" PRIuFAST64 ",\n"
                          "  \"source_bytes_read\": %" PRIuFAST64 ",\n"
                          "  \"cache_hits\": %" PRIuFAST64 ",\n"
                          "  \"cache_misses\": %" PRIuFAST64 ",\n"
                          "  \"cache_bytes\": %" PRIu64 ",\n"
                          "  \"plans_made\": %" PRIuFAST64 ",\n"
                          "  \"files_laid_out\": %" PRIuFAST64 ",\n"
                          "  \"device\": \"%s\"\n"
                          "}\n",
                          atomic_load(&stats.bytes_served), atomic_load(&stats.bytes_computed),
                          atomic_load(&stats.bytes_hashed), atomic_load(&stats.source_bytes_read),
                          atomic_load(&stats.cache_hits), atomic_load(&stats.cache_misses),
                          runtime_cache_bytes(mount->runtime), atomic_load(&stats.plans_made),
                          atomic_load(&stats.files_laid_out), runtime_device(mount->runtime));
    return length < 0 ? NULL : text;
}

static char *errors_text(const Mount *mount)
{
    (void)mount;
    return log_recent_errors();
}

typedef struct {
    const char *name;
    mode_t mode;
    char *(*text)(const Mount *mount);
} ControlFile;

/* Errors name files and tensors that others may have no right to see, so they are for whoever mounted. */
static const ControlFile files[] = {
    {"errors", 0400, errors_text},
    {"stats.json", 0444, stats_text},
};

static const ControlFile *file_named(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(files); i++)
        if (!strcmp(name, files[i].name))
            return &files[i];
    return NULL;
}

bool control_stat(const char *name, struct stat *stat, Error *error)
{
    const ControlFile *file = file_named(name);
    if (*name && !file)
        return fail(error, ENOENT);
    *stat = (struct stat){.st_nlink = 1, .st_uid = geteuid(), .st_gid = getegid()};
    stat->st_mode = file ? S_IFREG | file->mode : S_IFDIR | 0555;
    stat->st_atime = stat->st_mtime = stat->st_ctime = time(NULL);
    return true;
}

bool control_list(Listing *listing, Error *error)
{
    for (size_t i = 0; i < COUNT_OF(files); i++)
        if (!listing_add(listing, files[i].name, S_IFREG, 0, error))
            return false;
    return true;
}

char *control_text(const Mount *mount, const char *name)
{
    return file_named(name)->text(mount);
}
