/* Opening and reading files. */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "fs/base/fail.h"
#include "fs/base/pathname.h"
#include "fs/base/scope.h"
#include "fs/mount/control.h"
#include "fs/mount/operations.h"
#include "fs/save/change.h"
#include "fs/save/copy_up.h"

static bool hold(struct fuse_file_info *file, Handle content, Error *error)
{
    Handle *handle = malloc(sizeof *handle);
    if (!handle)
        return fail(error, ENOMEM);
    *handle = content;
    file->fh = (uintptr_t)handle;
    return true;
}

bool handle_saved(struct fuse_file_info *file, Node *node, int fd, Error *error)
{
    SCOPED(fd) int own = fd;
    SCOPED(fd) int pin = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (!succeeded(pin, error) || !hold(file, (Handle){.fd = fd}, error))
        return false;
    take_fd(&own);
    node_pin(node, take_fd(&pin));
    /* What cannot be read cannot be mapped either, so a second copy in the page cache would serve nobody. */
    file->direct_io = (file->flags & O_ACCMODE) == O_WRONLY;
    return true;
}

void handle_close(const struct fuse_file_info *file, Node *node)
{
    Handle *handle = held_by(file);
    if (handle->entry)
        node_close_in_view(node);
    if (handle->fd >= 0)
        node_unpin(node);
    entry_release(handle->entry);
    drop_fd(&handle->fd);
    free(handle->text);
    free(handle);
}

static bool open_virtual(const Mount *mount, Node *node, struct fuse_file_info *file, Error *error)
{
    if (!node_open_in_view(node, error))
        return false;
    Entry *entry = lookup_entry(mount, node, error);
    if (!entry || !hold(file, (Handle){.entry = entry, .fd = -1}, error)) {
        entry_release(entry);
        node_close_in_view(node);
        return false;
    }
    file->direct_io = mount->options->io == IO_DIRECT;
    file->keep_cache = true; /* a node's bytes never change */
    return true;
}

/* The copy is another node, which the kernel finds and opens when it is told that this one is stale. */
static bool open_virtual_to_write(const Mount *mount, Node *node, int flags, Error *error)
{
    char path[PATH_MAX];
    if (!mount->overlay)
        return fail(error, EROFS);
    bool copied = node_path(node, "", path, error) &&
                  (flags & O_TRUNC ? copy_up_empty : copy_up)(mount->overlay, path, error);
    return (copied || error->code == ENOENT) && fail(error, ESTALE);
}

static bool open_saved(fuse_req_t request, Node *node, struct fuse_file_info *file, Error *error)
{
    Caller caller;
    caller_of(request, &caller);
    SCOPED(fd) int reached = lookup_reach(fuse_req_userdata(request), node, error);
    int fd = reached < 0 ? -1 : change_open(&caller, reached, file->flags, error);
    return fd >= 0 && handle_saved(file, node, fd, error);
}

static bool open_control(const Mount *mount, Node *node, struct fuse_file_info *file, Error *error)
{
    char path[PATH_MAX];
    if (!node_path(node, "", path, error))
        return false;
    char *text = control_text(mount, pathname_last(path));
    if (!text || !hold(file, (Handle){.text = text, .fd = -1}, error)) {
        free(text);
        return fail(error, ENOMEM);
    }
    file->direct_io = true; /* its size is not known beforehand */
    return true;
}

static void on_open(fuse_req_t request, fuse_ino_t id, struct fuse_file_info *file)
{
    const Mount *mount = fuse_req_userdata(request);
    Node *node = node_of(mount, id);
    bool writes = (file->flags & O_ACCMODE) != O_RDONLY || file->flags & O_TRUNC;
    Error error;
    bool opened;
    if (node_kind(node) == NODE_SAVED)
        opened = open_saved(request, node, file, &error);
    else if (node_kind(node) == NODE_CONTROL)
        opened = writes ? fail(&error, EPERM) : open_control(mount, node, file, &error);
    else if (writes)
        opened = open_virtual_to_write(mount, node, file->flags, &error);
    else
        opened = open_virtual(mount, node, file, &error);

    if (!opened)
        reply_error(request, &error);
    else if (fuse_reply_open(request, file))
        handle_close(file, node);
}

typedef struct {
    fuse_req_t request; /* NULL once it is answered */
    size_t size;
} Reply;

/* If a mapping faults under the kernel's copy, the kernel itself fails the read with EIO. */
static bool reply_pieces(void *context, const struct iovec *pieces, int count, Error *error)
{
    Reply *reply = context;
    stats.bytes_served += reply->size;
    int result = fuse_reply_iov(reply->request, pieces, count);
    reply->request = NULL;
    if (!result)
        return true;
    stats.bytes_served -= reply->size;
    return result == -EFAULT ? error_set(error, EIO, "a source file was cut short while it was being read")
                             : fail(error, -result);
}

/* How many of `size` bytes at `offset` a file of `length` has. */
static size_t available(uint64_t length, off_t offset, size_t size)
{
    return (uint64_t)offset < length ? MIN(size, length - (uint64_t)offset) : 0;
}

static void read_virtual(fuse_req_t request, const Entry *entry, size_t size, off_t offset)
{
    const Mount *mount = fuse_req_userdata(request);
    Reply reply = {request, available((uint64_t)entry->stat.st_size, offset, size)};
    Error error;
    if (!reply.size)
        fuse_reply_buf(request, NULL, 0);
    else if (!recipe_read(mount->runtime, &entry->content, (uint64_t)offset, reply.size, reply_pieces, &reply,
                          &error))
        reply_error(reply.request, &error);
}

static void on_read(fuse_req_t request, fuse_ino_t id, size_t size, off_t offset, struct fuse_file_info *file)
{
    (void)id;
    const Handle *handle = held_by(file);
    if (handle->entry) {
        read_virtual(request, handle->entry, size, offset);
    } else if (handle->text) {
        size = available(strlen(handle->text), offset, size);
        fuse_reply_buf(request, size ? handle->text + offset : NULL, size);
    } else {
        struct fuse_bufvec range = FUSE_BUFVEC_INIT(size);
        range.buf[0].flags = FUSE_BUF_IS_FD | FUSE_BUF_FD_SEEK | FUSE_BUF_FD_RETRY;
        range.buf[0].fd = handle->fd;
        range.buf[0].pos = offset;
        fuse_reply_data(request, &range, 0);
    }
}

static void on_release(fuse_req_t request, fuse_ino_t id, struct fuse_file_info *file)
{
    handle_close(file, node_of(fuse_req_userdata(request), id));
    fuse_reply_err(request, 0);
}

void add_read_operations(struct fuse_lowlevel_ops *operations)
{
    operations->open = on_open;
    operations->read = on_read;
    operations->release = on_release;
}
