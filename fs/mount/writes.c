/* Operations that change the tree, which a mount has only with save=. */
#include <stdio.h>
#include <string.h>

#include "fs/base/fail.h"
#include "fs/base/file.h"
#include "fs/base/scope.h"
#include "fs/mount/operations.h"
#include "fs/save/change.h"
#include "fs/save/copy_up.h"

/* A request to change one name. */
typedef struct {
    const Mount *mount;
    Overlay *overlay;
    Caller caller;
    Node *node; /* the name's folder, or with no name the file itself */
    char path[PATH_MAX];
    Error error;
} Change;

static bool locate(Node *node, const char *name, char path[PATH_MAX], Error *error)
{
    return node_path(node, name, path, error) && (!overlay_reserves(path) || fail(error, EPERM));
}

static bool begin(Change *change, fuse_req_t request, fuse_ino_t id, const char *name)
{
    change->mount = fuse_req_userdata(request);
    change->overlay = change->mount->overlay;
    change->node = node_of(change->mount, id);
    caller_of(request, &change->caller);
    /* A saved file is reached by its inode, even once its folder is gone. */
    return node_kind(change->node) == NODE_SAVED || locate(change->node, name, change->path, &change->error);
}

static void reply_done(fuse_req_t request, bool done, const Error *error)
{
    if (done)
        fuse_reply_err(request, 0);
    else
        reply_error(request, error);
}

static void make(fuse_req_t request, fuse_ino_t parent, const char *name, Making making)
{
    Change change;
    if (begin(&change, request, parent, name) &&
        change_make(change.overlay, &change.caller, change.path, making, &change.error))
        reply_lookup(request, change.node, name);
    else
        reply_error(request, &change.error);
}

static void on_mknod(fuse_req_t request, fuse_ino_t parent, const char *name, mode_t mode, dev_t device)
{
    (void)device;
    make(request, parent, name, (Making){.mode = mode});
}

static void on_mkdir(fuse_req_t request, fuse_ino_t parent, const char *name, mode_t mode)
{
    make(request, parent, name, (Making){.mode = S_IFDIR | mode});
}

static void on_symlink(fuse_req_t request, const char *target, fuse_ino_t parent, const char *name)
{
    make(request, parent, name, (Making){.mode = S_IFLNK, .target = target});
}

/* A descriptor of the change's file in the save folder, to which it is copied first if need be. */
static int reach_for_change(Change *change, bool emptied)
{
    if (node_kind(change->node) == NODE_SAVED)
        return lookup_reach(change->mount, change->node, &change->error);
    if (!(emptied ? copy_up_empty : copy_up)(change->overlay, change->path, &change->error))
        return -1;
    return overlay_reach(change->overlay, change->path, &change->error);
}

static void on_link(fuse_req_t request, fuse_ino_t id, fuse_ino_t parent, const char *name)
{
    Change original;
    SCOPED(fd) int fd = begin(&original, request, id, "") ? reach_for_change(&original, false) : -1;
    if (fd < 0)
        reply_error(request, &original.error);
    else
        make(request, parent, name, (Making){.original = fd});
}

/* Counts one look-up of the new file's node. */
static Handle *create_file(Change *change, const char *name, int flags, mode_t mode)
{
    const Mount *mount = change->mount;
    Error *error = &change->error;
    SCOPED(fd) int fd = change_create(change->overlay, &change->caller, change->path, flags, mode, error);
    Finding finding = {.kind = NODE_SAVED};
    if (fd < 0 || !succeeded(fstat(fd, &finding.stat), error))
        return NULL;
    finding.generation = finding.stat.st_ino;
    Node *node = nodes_remember(mount->nodes, change->node, name, &finding);
    if (!node) {
        fail(error, ENOMEM);
        return NULL;
    }
    Handle *handle = handle_new(mount->handles, node, error);
    if (handle && handle_take_saved(handle, take_fd(&fd), error))
        return handle;
    handle_close(mount->handles, handle);
    node_release(node);
    return NULL;
}

static void on_create(fuse_req_t request, fuse_ino_t parent, const char *name, mode_t mode,
                      struct fuse_file_info *file)
{
    Change change;
    Handle *handle =
        begin(&change, request, parent, name) ? create_file(&change, name, file->flags, mode) : NULL;
    if (!handle) {
        reply_error(request, &change.error);
        return;
    }
    file->fh = (uintptr_t)handle;
    file->direct_io = saved_file_is_direct(file);
    struct fuse_entry_param description = describe_node(change.mount, handle->node);
    if (fuse_reply_create(request, &description, file)) {
        node_release(handle->node);
        handle_close(change.mount->handles, handle);
    }
}

static void on_remove(fuse_req_t request, fuse_ino_t parent, const char *name)
{
    Change change;
    bool removed = begin(&change, request, parent, name) &&
                   change_remove(change.overlay, &change.caller, change.path, &change.error);
    if (removed)
        nodes_remove(change.mount->nodes, change.node, name);
    reply_done(request, removed, &change.error);
}

/* A reader that has just looked up the file being replaced must still be able to open it. */
static bool replace(Change *change, Node *folder, const char *name, const char *path, unsigned flags)
{
    Node *replaced = nodes_find(change->mount->nodes, folder, name);
    int pin = -1;
    if (replaced && node_kind(replaced) == NODE_SAVED)
        pin = lookup_reach(change->mount, replaced, &change->error);
    if (pin >= 0)
        node_pin(replaced, pin);
    bool renamed = change_rename(change->overlay, &change->caller, change->path, path, flags, &change->error);
    if (pin >= 0 && !renamed)
        node_unpin(replaced);
    if (replaced)
        node_release(replaced);
    return renamed;
}

static void on_rename(fuse_req_t request, fuse_ino_t parent, const char *name, fuse_ino_t new_parent,
                      const char *new_name, unsigned flags)
{
    Node *folder = node_of(fuse_req_userdata(request), new_parent);
    Change change;
    char path[PATH_MAX];
    bool renamed = begin(&change, request, parent, name) && locate(folder, new_name, path, &change.error) &&
                   replace(&change, folder, new_name, path, flags);
    if (renamed)
        nodes_move(change.mount->nodes, change.node, name, folder, new_name);
    reply_done(request, renamed, &change.error);
}

static struct timespec time_to_set(struct timespec time, bool given, bool now)
{
    return now     ? (struct timespec){.tv_nsec = UTIME_NOW}
           : given ? time
                   : (struct timespec){.tv_nsec = UTIME_OMIT};
}

static Attributes attributes_of(const struct stat *stat, int set)
{
    /* Truncating sets the time itself, and may be done by one who could not set it. */
    if (set & FUSE_SET_ATTR_SIZE)
        set &= ~(FUSE_SET_ATTR_MTIME | FUSE_SET_ATTR_MTIME_NOW);
    return (Attributes){
        .size = set & FUSE_SET_ATTR_SIZE ? stat->st_size : -1,
        .mode = set & FUSE_SET_ATTR_MODE ? stat->st_mode : (mode_t)-1,
        .uid = set & FUSE_SET_ATTR_UID ? stat->st_uid : (uid_t)-1,
        .gid = set & FUSE_SET_ATTR_GID ? stat->st_gid : (gid_t)-1,
        .times = {time_to_set(stat->st_atim, set & FUSE_SET_ATTR_ATIME, set & FUSE_SET_ATTR_ATIME_NOW),
                  time_to_set(stat->st_mtim, set & FUSE_SET_ATTR_MTIME, set & FUSE_SET_ATTR_MTIME_NOW)},
    };
}

static bool set_attributes(Change *change, Attributes attributes, const Handle *handle)
{
    /* ftruncate() goes by how the file was opened, whatever its mode is now. */
    if (handle && attributes.size >= 0) {
        if (!succeeded(ftruncate(handle->fd, attributes.size), &change->error))
            return false;
        attributes.size = -1;
    }
    SCOPED(fd) int fd = reach_for_change(change, attributes.size == 0);
    return fd >= 0 && change_attributes(&change->caller, fd, &attributes, &change->error);
}

static void on_setattr(fuse_req_t request, fuse_ino_t id, struct stat *stat, int set,
                       struct fuse_file_info *file)
{
    Change change;
    if (begin(&change, request, id, "") &&
        set_attributes(&change, attributes_of(stat, set), file ? handle_of(file) : NULL))
        reply_stat(request, change.node);
    else
        reply_error(request, &change.error);
}

static void on_readlink(fuse_req_t request, fuse_ino_t id)
{
    const Mount *mount = fuse_req_userdata(request);
    Error error;
    char target[PATH_MAX + 1] = "";
    SCOPED(fd) int fd = lookup_reach(mount, node_of(mount, id), &error);
    if (fd >= 0 && succeeded(readlinkat(fd, "", target, PATH_MAX), &error))
        fuse_reply_readlink(request, target);
    else
        reply_error(request, &error);
}

static void on_write(fuse_req_t request, fuse_ino_t id, const char *bytes, size_t size, off_t offset,
                     struct fuse_file_info *file)
{
    (void)id;
    ssize_t written = pwrite(handle_of(file)->fd, bytes, size, offset);
    if (written < 0)
        fuse_reply_err(request, errno);
    else
        fuse_reply_write(request, (size_t)written);
}

static void on_fallocate(fuse_req_t request, fuse_ino_t id, int mode, off_t offset, off_t length,
                         struct fuse_file_info *file)
{
    (void)id;
    fuse_reply_err(request, fallocate(handle_of(file)->fd, mode, offset, length) ? errno : 0);
}

/* NFS writes back, and reports a full disk, when a descriptor is closed. */
static void on_flush(fuse_req_t request, fuse_ino_t id, struct fuse_file_info *file)
{
    (void)id;
    int twin = fcntl(handle_of(file)->fd, F_DUPFD_CLOEXEC, 0);
    fuse_reply_err(request, handle_of(file)->fd >= 0 && (twin < 0 || close(twin)) ? errno : 0);
}

static void on_fsync(fuse_req_t request, fuse_ino_t id, int data_only, struct fuse_file_info *file)
{
    (void)id;
    int fd = handle_of(file)->fd;
    fuse_reply_err(request, fd >= 0 && (data_only ? fdatasync(fd) : fsync(fd)) ? errno : 0);
}

static void on_fsyncdir(fuse_req_t request, fuse_ino_t id, int data_only, struct fuse_file_info *file)
{
    (void)data_only;
    (void)file;
    Change change;
    Error *error = &change.error;
    SCOPED(fd)
    int fd = begin(&change, request, id, "") ? overlay_reach(change.overlay, change.path, error) : -1;
    reply_done(request, fd < 0 ? error->code == ENOENT : succeeded(file_sync_folder(fd), error), error);
}

void add_write_operations(struct fuse_lowlevel_ops *operations)
{
    operations->mknod = on_mknod;
    operations->mkdir = on_mkdir;
    operations->symlink = on_symlink;
    operations->link = on_link;
    operations->create = on_create;
    operations->unlink = on_remove;
    operations->rmdir = on_remove;
    operations->rename = on_rename;
    operations->setattr = on_setattr;
    operations->readlink = on_readlink;
    operations->write = on_write;
    operations->fallocate = on_fallocate;
    operations->flush = on_flush;
    operations->fsync = on_fsync;
    operations->fsyncdir = on_fsyncdir;
}
