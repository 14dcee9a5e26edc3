#include "fs/base/listing.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/fail.h"
#include "fs/base/scope.h"

bool listing_add(Listing *listing, const char *name, mode_t type, ino_t inode, Error *error)
{
    if (listing->count == listing->capacity) {
        size_t capacity = 2 * listing->capacity + 16;
        Listed *items = reallocarray(listing->items, capacity, sizeof *items);
        if (!items)
            return error_set(error, ENOMEM, "out of memory");
        listing->items = items;
        listing->capacity = capacity;
    }
    char *copy = strdup(name);
    if (!copy)
        return error_set(error, ENOMEM, "out of memory");
    listing->items[listing->count++] = (Listed){copy, type, inode};
    return true;
}

typedef struct {
    Listing *listing;
    Error *error;
    bool complete;
} Collector;

static void collect(void *context, const char *name, bool is_folder)
{
    Collector *collector = context;
    collector->complete &=
        listing_add(collector->listing, name, is_folder ? S_IFDIR : S_IFREG, 0, collector->error);
}

bool listing_add_view(Listing *listing, Engine *engine, const View *view, const char *path, Error *error)
{
    Collector collector = {listing, error, true};
    return engine_list(engine, view, path, collect, &collector, error) && collector.complete;
}

bool listing_add_folder(Listing *listing, int folder, Error *error)
{
    SCOPED(fd) int readable = openat(folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    SCOPED(dir) DIR *dir = readable < 0 ? NULL : fdopendir(readable);
    if (!dir)
        return fail(error, errno);
    take_fd(&readable);
    for (;;) {
        errno = 0;
        const struct dirent *next = readdir(dir);
        if (!next)
            return !errno || fail(error, errno);
        bool dots = !strcmp(next->d_name, ".") || !strcmp(next->d_name, "..");
        if (!dots && !listing_add(listing, next->d_name, DTTOIF(next->d_type), next->d_ino, error))
            return false;
    }
}

void drop_listing(Listing *listing)
{
    FOR_EACH(listed, *listing)
        free(listed->name);
    free(listing->items);
    *listing = (Listing){0};
}
