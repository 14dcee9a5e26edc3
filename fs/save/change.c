#include "fs/save/change.h"

#include <fcntl.h>
#include <stdio.h>

#include "fs/base/fail.h"
#include "fs/base/pathname.h"
#include "fs/base/scope.h"
#include "fs/save/copy_up.h"
#include "reshard/base/path.h"

static mode_t permitted(mode_t mode)
{
    return mode & (S_ISDIR(mode) ? 03777 : 01777);
}

/* Writes come with their offsets, and those of a shared mapping must not be appended. */
static int open_flags(int flags)
{
    int appends = (flags & O_ACCMODE) == O_WRONLY ? O_APPEND : 0;
    return (flags & (O_ACCMODE | O_TRUNC | O_SYNC | O_DSYNC | appends)) | O_CLOEXEC;
}

/* The folder in DIR that `path` belongs in, made if only the view has it. */
static int reach_parent(const Overlay *overlay, const char *path, Error *error)
{
    char parent[PATH_MAX];
    return copy_up(overlay, pathname_parent(parent, path), error) ? overlay_reach(overlay, parent, error)
                                                                  : -1;
}

int change_create(const Overlay *overlay, const Caller *caller, const char *path, int flags, mode_t mode,
                  Error *error)
{
    SCOPED(fd) int folder = reach_parent(overlay, path, error);
    if (folder < 0)
        return -1;
    ACT_AS(caller);
    int fd = openat(folder, pathname_last(path), open_flags(flags) | O_CREAT | O_EXCL, permitted(mode));
    /* If another node was faster, the kernel must look at what it made. */
    if (fd < 0)
        fail(error, errno == EEXIST && !(flags & O_EXCL) ? ESTALE : errno);
    return fd;
}

int change_open(const Caller *caller, int reached, int flags, Error *error)
{
    ACT_AS(caller);
    int fd = open(alias_of(reached).path, open_flags(flags));
    succeeded(fd, error);
    return fd;
}

bool change_make(const Overlay *overlay, const Caller *caller, const char *path, Making making, Error *error)
{
    if (S_ISCHR(making.mode) || S_ISBLK(making.mode))
        return fail(error, EPERM);
    SCOPED(fd) int folder = reach_parent(overlay, path, error);
    if (folder < 0)
        return false;
    const char *name = pathname_last(path);
    ACT_AS(caller);
    switch (making.mode & S_IFMT) {
    case 0:
        return succeeded(linkat(AT_FDCWD, alias_of(making.original).path, folder, name, AT_SYMLINK_FOLLOW),
                         error);
    case S_IFLNK:
        return succeeded(symlinkat(making.target, folder, name), error);
    case S_IFDIR:
        return succeeded(mkdirat(folder, name, permitted(making.mode)), error);
    default:
        return succeeded(mknodat(folder, name, (making.mode & S_IFMT) | permitted(making.mode), 0), error);
    }
}

/* Succeeds unless `path` is a folder that shows something. */
static bool check_empty(const Overlay *overlay, const char *path, Error *error)
{
    struct stat stat;
    SCOPED(entry) Entry *entry = NULL;
    if (!overlay_find(overlay, NULL, path, &stat, &entry, error))
        return error->code == ENOENT;
    SCOPED(listing) Listing names = {0};
    if (S_ISDIR(stat.st_mode) && !overlay_list(overlay, NULL, path, &names, error))
        return false;
    return !names.count || fail(error, ENOTEMPTY);
}

/* Keeps the view's `path` from showing through when DIR's is gone, and likewise the shards that it hid. */
static bool hide(const Overlay *overlay, const char *path, bool is_saved, Error *error)
{
    Origin origin;
    SCOPED(entry) Entry *entry = engine_stat(overlay->engine, overlay->view, path, &origin, error);
    if (!entry && (error->code == ENOENT || error->code == ENOTDIR))
        return true;
    if (entry && entry->rank && is_saved &&
        !hidden_add(overlay->hidden, HIDE_SHARDS, origin.shards_in, error))
        return false;
    return hidden_add(overlay->hidden, HIDE_PATH, path, error);
}

bool change_remove(const Overlay *overlay, const Caller *caller, const char *path, Error *error)
{
    struct stat stat;
    SCOPED(entry) Entry *entry = NULL;
    if (!overlay_find(overlay, caller, path, &stat, &entry, error) || !check_empty(overlay, path, error) ||
        !hide(overlay, path, !entry, error))
        return false;
    if (entry)
        return true;
    SCOPED(fd) int folder = reach_parent(overlay, path, error);
    ACT_AS(caller);
    return folder >= 0 &&
           succeeded(unlinkat(folder, pathname_last(path), S_ISDIR(stat.st_mode) ? AT_REMOVEDIR : 0), error);
}

bool change_rename(const Overlay *overlay, const Caller *caller, const char *from, const char *to,
                   unsigned flags, Error *error)
{
    if (flags & ~(unsigned)RENAME_NOREPLACE)
        return fail(error, EINVAL);
    if (!check_empty(overlay, to, error) || !copy_up_tree(overlay, from, error))
        return false;
    SCOPED(fd) int from_folder = reach_parent(overlay, from, error);
    SCOPED(fd) int to_folder = from_folder < 0 ? -1 : reach_parent(overlay, to, error);
    if (to_folder < 0 || !hide(overlay, from, true, error))
        return false;
    ACT_AS(caller);
    return succeeded(renameat2(from_folder, pathname_last(from), to_folder, pathname_last(to), flags), error);
}

bool change_attributes(const Caller *caller, int reached, const Attributes *attributes, Error *error)
{
    Alias alias = alias_of(reached);
    bool owner = attributes->uid != (uid_t)-1 || attributes->gid != (gid_t)-1;
    ACT_AS(caller);
    bool failed = (attributes->size >= 0 && truncate(alias.path, attributes->size)) ||
                  (owner && fchownat(reached, "", attributes->uid, attributes->gid, AT_EMPTY_PATH)) ||
                  (attributes->mode != (mode_t)-1 && chmod(alias.path, permitted(attributes->mode))) ||
                  utimensat(AT_FDCWD, alias.path, attributes->times, 0);
    return !failed || fail(error, errno);
}
