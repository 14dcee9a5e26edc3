#include "fs/save/overlay.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "fs/base/closed.h"
#include "fs/base/fail.h"
#include "fs/base/pathname.h"
#include "fs/base/scope.h"
#include "fs/save/copy_up.h"
#include "fs/save/tags.h"

/* The new folder takes the place of the view's root, so it lets in the same users. Where root mounts, it also
 * has the same owner, who could not save otherwise. */
static bool make_folder(const Overlay *overlay, const char *path, Error *error)
{
    char parent[PATH_MAX];
    SCOPED(entry) Entry *root = engine_lookup(overlay->engine, overlay->view, "", error);
    if (!root || !pathname_make_folder(pathname_parent(parent, path), error))
        return false;
    struct stat like = root->stat;
    like.st_mode &= ~(mode_t)S_IWOTH;
    if (mkdir(path, closed_mode(&like)))
        return errno == EEXIST || error_from_errno(error, "cannot create %s", path);
    SCOPED(fd) int made = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (made < 0)
        return error_from_errno(error, "cannot create %s", path);
    if (!geteuid() && !fchown(made, like.st_uid, like.st_gid))
        fchmod(made, (like.st_mode & 0777) | S_IRWXU);
    else
        closed_give_group(made, &like, S_IWGRP);
    return true;
}

static bool open_folder(Overlay *overlay, const char *path, Error *error)
{
    if (!make_folder(overlay, path, error) ||
        !engine_check_saved(overlay->engine, overlay->view, path, error))
        return false;
    overlay->folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (overlay->folder < 0 || faccessat(overlay->folder, ".", W_OK | X_OK, AT_EACCESS))
        return error_from_errno(error, "cannot write in the save folder %s", path);
    overlay->hidden = hidden_new(overlay->folder);
    if (!overlay->hidden)
        return error_set(error, ENOMEM, "out of memory");
    copy_up_sweep(overlay);
    return hidden_refresh(overlay->hidden, error);
}

Overlay *overlay_open(const char *path, Engine *engine, Runtime *runtime, const View *view, Error *error)
{
    Overlay *overlay = malloc(sizeof *overlay);
    if (!overlay) {
        error_set(error, ENOMEM, "out of memory");
        return NULL;
    }
    *overlay = (Overlay){.engine = engine, .runtime = runtime, .view = view, .folder = -1};
    if (open_folder(overlay, path, error))
        return overlay;
    overlay_close(overlay);
    return NULL;
}

void overlay_close(Overlay *overlay)
{
    if (!overlay)
        return;
    hidden_free(overlay->hidden);
    drop_fd(&overlay->folder);
    free(overlay);
}

bool overlay_reserves(const char *path)
{
    size_t length = strlen(HIDDEN_FILE);
    return !strncmp(path, HIDDEN_FILE, length) && strchr("/-", path[length]);
}

int overlay_reach(const Overlay *overlay, const char *path, Error *error)
{
    char names[PATH_MAX];
    if (!pathname_join(names, "", *path ? path : ".", error))
        return -1;
    int fd = -1;
    for (char *rest = names; rest;) {
        SCOPED(fd) int above = fd;
        fd = openat(above < 0 ? overlay->folder : above, strsep(&rest, "/"), O_PATH | O_NOFOLLOW | O_CLOEXEC);
        if (fd < 0) {
            fail(error, errno == ENOTDIR ? ENOENT : errno);
            break;
        }
    }
    return fd;
}

/* Succeeds if the view has this folder and it is not hidden, and the caller has `access` to the source's. */
static bool check_view_folder(const Overlay *overlay, const Caller *caller, const char *path, int access,
                              Error *error)
{
    if (hidden_has(overlay->hidden, HIDE_PATH, path))
        return fail(error, ENOENT);
    SCOPED(entry) Entry *folder = engine_lookup(overlay->engine, overlay->view, path, error);
    if (!folder)
        return false;
    if (!S_ISDIR(folder->stat.st_mode))
        return fail(error, ENOENT);
    return caller_may(caller, &folder->stat, access) || fail(error, EACCES);
}

/* The view's entry, unless it is hidden. */
static Entry *find_in_view(const Overlay *overlay, const char *path, Error *error)
{
    if (hidden_has(overlay->hidden, HIDE_PATH, path)) {
        fail(error, ENOENT);
        return NULL;
    }
    Origin origin;
    Entry *entry = engine_stat(overlay->engine, overlay->view, path, &origin, error);
    if (!entry && error->code == ENOTDIR)
        fail(error, ENOENT);
    if (!entry || tags_check_shown(overlay, path, entry, &origin, error))
        return entry;
    entry_release(entry);
    return NULL;
}

bool overlay_find(const Overlay *overlay, const Caller *caller, const char *path, struct stat *stat,
                  Entry **entry, Error *error)
{
    *entry = NULL;
    if (overlay_reserves(path))
        return fail(error, ENOENT);
    SCOPED(fd) int saved = overlay_reach(overlay, path, error);
    if (saved < 0 && error->code == ENOENT && hidden_refresh(overlay->hidden, error)) {
        *entry = find_in_view(overlay, path, error);
        /* The file may have been saved this very moment, and so have hidden its original. */
        if (!*entry && error->code == ENOENT)
            saved = overlay_reach(overlay, path, error);
    }
    if (!*entry)
        return saved >= 0 && succeeded(fstat(saved, stat), error);

    *stat = (*entry)->stat;
    char parent[PATH_MAX];
    if (caller_is_trusted(caller) ||
        check_view_folder(overlay, caller, pathname_parent(parent, path), X_OK, error))
        return true;
    entry_release(*entry);
    *entry = NULL;
    return false;
}

static bool list_saved(int folder, const char *path, Listing *listing, Error *error)
{
    SCOPED(listing) Listing saved = {0};
    if (!listing_add_folder(&saved, folder, error))
        return false;
    FOR_EACH(listed, saved) {
        ino_t inode = listed->type == S_IFDIR ? 0 : listed->inode;
        if ((*path || !overlay_reserves(listed->name)) &&
            !listing_add(listing, listed->name, listed->type, inode, error))
            return false;
    }
    return true;
}

/* Adds the view's names that are neither hidden nor in `saved`, which is DIR's folder or -1. */
static bool list_view(const Overlay *overlay, int saved, const char *path, Listing *listing, Error *error)
{
    SCOPED(listing) Listing names = {0};
    bool in_saved_tag;
    if (!listing_add_view(&names, overlay->engine, overlay->view, path, error) ||
        !tags_may_hide_in(overlay, path, &in_saved_tag, error))
        return false;
    FOR_EACH(listed, names) {
        char child[PATH_MAX];
        if (!pathname_join(child, path, listed->name, error))
            return false;
        if (overlay_reserves(child) || hidden_has(overlay->hidden, HIDE_PATH, child) ||
            (saved >= 0 && !fstatat(saved, listed->name, &(struct stat){0}, AT_SYMLINK_NOFOLLOW)))
            continue;
        SCOPED(entry) Entry *entry = in_saved_tag ? find_in_view(overlay, child, error) : NULL;
        if (in_saved_tag && !entry && error->code == ENOENT)
            continue;
        if (!listing_add(listing, listed->name, listed->type, 0, error))
            return false;
    }
    return true;
}

bool overlay_list(const Overlay *overlay, const Caller *caller, const char *path, Listing *listing,
                  Error *error)
{
    SCOPED(fd) int saved = overlay_reach(overlay, path, error);
    if (saved < 0 ? error->code != ENOENT : !list_saved(saved, path, listing, error))
        return false;
    if (!hidden_refresh(overlay->hidden, error))
        return false;
    if (check_view_folder(overlay, caller, path, R_OK, error))
        return list_view(overlay, saved, path, listing, error);
    return saved >= 0 && (error->code == ENOENT || error->code == ENOTDIR || error->code == EACCES);
}
