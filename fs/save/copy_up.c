#include "fs/save/copy_up.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/param.h>
#include <sys/random.h>

#include "fs/base/fail.h"
#include "fs/base/file.h"
#include "fs/base/pathname.h"
#include "fs/base/scope.h"
#include "fs/save/tags.h"

#define DRAFT_PREFIX HIDDEN_FILE "-"

/* A copy in the making, at DIR's root. Its lock tells it from one that was abandoned. */
typedef struct {
    int folder;
    int fd;
    char name[sizeof DRAFT_PREFIX + 16]; /* "" once there is nothing to remove */
} Draft;

static void remove_draft(int folder, const char *name)
{
    if (unlinkat(folder, name, 0))
        unlinkat(folder, name, AT_REMOVEDIR);
}

static void drop_draft(Draft *draft)
{
    if (!draft->name[0])
        return;
    drop_fd(&draft->fd);
    remove_draft(draft->folder, draft->name);
}

static bool draft_open(Draft *draft, const Overlay *overlay, bool is_folder)
{
    uint64_t unique;
    if (getrandom(&unique, sizeof unique, 0) < 0)
        return false;
    *draft = (Draft){.folder = overlay->folder, .fd = -1};
    snprintf(draft->name, sizeof draft->name, DRAFT_PREFIX "%016" PRIx64, unique);
    if (is_folder && mkdirat(draft->folder, draft->name, 0700))
        return false;
    int flags = is_folder ? O_RDONLY | O_DIRECTORY : O_WRONLY | O_CREAT | O_EXCL;
    draft->fd = openat(draft->folder, draft->name, flags | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (draft->fd >= 0)
        flock(draft->fd, LOCK_EX | LOCK_NB);
    return draft->fd >= 0;
}

/* A copy that cannot go to its original's owner is the daemon's, which must be able to change it. */
static bool take_attributes(int fd, const struct stat *original)
{
    mode_t mode = original->st_mode & (S_ISDIR(original->st_mode) ? 03777 : 0777);
    if (geteuid() || fchown(fd, original->st_uid, original->st_gid))
        mode |= S_ISDIR(original->st_mode) ? S_IRWXU : S_IRUSR | S_IWUSR;
    return !fchmod(fd, mode) && !futimens(fd, (struct timespec[]){original->st_atim, original->st_mtim});
}

static bool draft_write(Draft *draft, const Overlay *overlay, const char *path, const Entry *entry,
                        uint64_t size, Error *error)
{
    if (!draft_open(draft, overlay, S_ISDIR(entry->stat.st_mode)))
        return error_from_errno(error, "cannot copy %s to the save folder", path);
    for (uint64_t offset = 0; offset < size; offset += FILE_RANGE_BYTES)
        if (!file_write_range(overlay->runtime, entry, offset, MIN(size - offset, FILE_RANGE_BYTES),
                              draft->fd, path, error))
            return false;
    return (take_attributes(draft->fd, &entry->stat) && (!size || !fsync(draft->fd))) ||
           error_from_errno(error, "cannot copy %s to the save folder", path);
}

/* If another thread or node was faster, its file stays. */
static bool draft_publish(Draft *draft, const Overlay *overlay, const char *path, Error *error)
{
    char parent[PATH_MAX];
    SCOPED(fd) int folder = overlay_reach(overlay, pathname_parent(parent, path), error);
    if (folder < 0)
        return false;
    if (file_publish(draft->folder, draft->name, folder, pathname_last(path)) && errno != EEXIST)
        return error_from_errno(error, "cannot copy %s to the save folder", path);
    return succeeded(file_sync_folder(folder), error);
}

static bool copy_parent(const Overlay *overlay, const char *path, Error *error)
{
    char parent[PATH_MAX];
    return copy_up(overlay, pathname_parent(parent, path), error);
}

static bool copy_one(const Overlay *overlay, const char *path, const Entry *entry, uint64_t size,
                     Error *error)
{
    SCOPED(draft) Draft draft = {0};
    return copy_parent(overlay, path, error) && draft_write(&draft, overlay, path, entry, size, error) &&
           draft_publish(&draft, overlay, path, error);
}

/* Adds the paths of the tag's shards that are shown in `folder`, or in a rank's folder there. */
static bool list_shards(const Overlay *overlay, const char *tag, const char *folder, Listing *shards,
                        Error *error)
{
    SCOPED(listing) Listing names = {0};
    if (!overlay_list(overlay, NULL, folder, &names, error))
        return false;
    FOR_EACH(listed, names) {
        char path[PATH_MAX];
        struct stat stat;
        SCOPED(entry) Entry *entry = NULL;
        if (!pathname_join(path, folder, listed->name, error) ||
            !overlay_find(overlay, NULL, path, &stat, &entry, error))
            return false;
        if (S_ISDIR(stat.st_mode) && !strcmp(folder, tag) && !list_shards(overlay, tag, path, shards, error))
            return false;
        bool is_shard = false;
        if ((entry && !tags_include(overlay, tag, path, &is_shard, error)) ||
            (is_shard && !listing_add(shards, path, S_IFREG, 0, error)))
            return false;
    }
    return true;
}

/* The first shard to appear hides the rest, so none does until all are written. */
static bool copy_shards(const Overlay *overlay, const Listing *shards, uint64_t version, Draft *drafts,
                        Error *error)
{
    for (size_t i = 0; i < shards->count; i++) {
        const char *path = shards->items[i].name;
        Origin origin;
        SCOPED(entry) Entry *entry = engine_trace(overlay->engine, overlay->view, path, &origin, error);
        /* The tracker has moved, or the tag was rewritten. */
        if (entry && origin.version != version)
            return fail(error, ESTALE);
        if (!entry || !copy_parent(overlay, path, error) ||
            !draft_write(&drafts[i], overlay, path, entry, (uint64_t)entry->stat.st_size, error))
            return false;
    }
    for (size_t i = 0; i < shards->count; i++)
        if (!draft_publish(&drafts[i], overlay, shards->items[i].name, error))
            return false;
    return true;
}

static bool copy_tag(const Overlay *overlay, const char *shard, Error *error)
{
    Origin origin;
    SCOPED(entry) Entry *entry = engine_trace(overlay->engine, overlay->view, shard, &origin, error);
    SCOPED(listing) Listing shards = {0};
    if (!entry || !list_shards(overlay, origin.shards_in, origin.shards_in, &shards, error))
        return false;
    Draft *drafts = calloc(shards.count + 1, sizeof *drafts);
    if (!drafts)
        return fail(error, ENOMEM);
    bool copied = copy_shards(overlay, &shards, origin.version, drafts, error);
    for (size_t i = 0; i < shards.count; i++)
        drop_draft(&drafts[i]);
    free(drafts);
    return copied;
}

static bool copy_path(const Overlay *overlay, const char *path, bool with_bytes, Error *error)
{
    struct stat stat;
    SCOPED(entry) Entry *shown = NULL;
    if (!overlay_find(overlay, NULL, path, &stat, &shown, error))
        return false;
    if (!shown)
        return true;
    SCOPED(entry) Entry *entry = engine_lookup(overlay->engine, overlay->view, path, error);
    if (!entry)
        return false;
    if (!with_bytes || S_ISDIR(entry->stat.st_mode))
        return copy_one(overlay, path, entry, 0, error);
    if (!entry_is_current(entry))
        return fail(error, ESTALE);
    return entry->rank ? copy_tag(overlay, path, error)
                       : copy_one(overlay, path, entry, (uint64_t)entry->stat.st_size, error);
}

bool copy_up(const Overlay *overlay, const char *path, Error *error)
{
    return copy_path(overlay, path, true, error);
}

bool copy_up_empty(const Overlay *overlay, const char *path, Error *error)
{
    return copy_path(overlay, path, false, error);
}

bool copy_up_tree(const Overlay *overlay, const char *path, Error *error)
{
    if (!copy_up(overlay, path, error))
        return false;
    SCOPED(entry) Entry *original = engine_lookup(overlay->engine, overlay->view, path, error);
    if (!original)
        return error->code == ENOENT || error->code == ENOTDIR;
    SCOPED(listing) Listing names = {0};
    if (S_ISDIR(original->stat.st_mode) && !overlay_list(overlay, NULL, path, &names, error))
        return error->code == ENOTDIR;
    FOR_EACH(listed, names) {
        char child[PATH_MAX];
        if (!pathname_join(child, path, listed->name, error) || !copy_up_tree(overlay, child, error))
            return false;
    }
    return true;
}

void copy_up_sweep(const Overlay *overlay)
{
    SCOPED(listing) Listing names = {0};
    listing_add_folder(&names, overlay->folder, &(Error){0});
    FOR_EACH(listed, names) {
        if (strncmp(listed->name, DRAFT_PREFIX, strlen(DRAFT_PREFIX)) != 0 ||
            strlen(listed->name) != sizeof(((Draft *)0)->name) - 1)
            continue;
        SCOPED(fd)
        int fd = openat(overlay->folder, listed->name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
        if (fd >= 0 && !flock(fd, LOCK_SH | LOCK_NB))
            remove_draft(overlay->folder, listed->name);
    }
}
