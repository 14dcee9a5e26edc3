/* Opening and reading files. */
#include <fnmatch.h>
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

/* Loaders map safetensors and GGUF files. Before libfuse 3.17 a direct file cannot be mapped shared, as
 * llama.cpp does it, and each new mapping of one throws away the pages of all the others. */
static bool is_read_directly(const Mount *mount, Node *node)
{
    if (mount->options->io != IO_AUTO)
        return mount->options->io == IO_DIRECT;
    char path[PATH_MAX];
    return !node_path(node, "", path, &(Error){0}) ||
           fnmatch("*.@(safetensors|gguf)", path, FNM_EXTMATCH) != 0;
}

static bool open_virtual(const Mount *mount, Handle *handle, struct fuse_file_info *file, Error *error)
{
    if (!node_open_in_view(handle->node, error))
        return false;
    handle->entry = lookup_entry_to_read(mount, handle->node, &handle->load, error);
    if (!handle->entry)
        node_close_in_view(handle->node);
    file->direct_io = is_read_directly(mount, handle->node);
    file->keep_cache = true; /* a node's bytes never change */
    return handle->entry != NULL;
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

static bool open_saved(fuse_req_t request, Handle *handle, struct fuse_file_info *file, Error *error)
{
    Caller caller;
    caller_of(request, &caller);
    SCOPED(fd) int reached = lookup_reach(fuse_req_userdata(request), handle->node, error);
    int fd = reached < 0 ? -1 : change_open(&caller, reached, file->flags, error);
    file->direct_io = saved_file_is_direct(file);
    return fd >= 0 && handle_take_saved(handle, fd, error);
}

static bool open_control(const Mount *mount, Handle *handle, struct fuse_file_info *file, Error *error)
{
    char path[PATH_MAX];
    if (!node_path(handle->node, "", path, error))
        return false;
    handle->text = control_text(mount, pathname_last(path));
    file->direct_io = true; /* its size is not known beforehand */
    return handle->text || fail(error, ENOMEM);
}

static bool open_file(fuse_req_t request, Handle *handle, struct fuse_file_info *file, Error *error)
{
    const Mount *mount = fuse_req_userdata(request);
    bool writes = (file->flags & O_ACCMODE) != O_RDONLY || file->flags & O_TRUNC;
    switch (node_kind(handle->node)) {
    case NODE_SAVED:
        return open_saved(request, handle, file, error);
    case NODE_CONTROL:
        return writes ? fail(error, EPERM) : open_control(mount, handle, file, error);
    default:
        return writes ? open_virtual_to_write(mount, handle->node, file->flags, error)
                      : open_virtual(mount, handle, file, error);
    }
}

static void on_open(fuse_req_t request, fuse_ino_t id, struct fuse_file_info *file)
{
    const Mount *mount = fuse_req_userdata(request);
    Error error;
    Handle *handle = handle_new(mount->handles, node_of(mount, id), &error);
    reply_open(request, file, handle, handle && open_file(request, handle, file, &error), &error);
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
    return result == -EFAULT
               ? error_set(error, EIO, "a source file was cut short, or its storage failed, during a read")
               : fail(error, -result);
}

/* How many of `size` bytes at `offset` a file of `length` has. */
static size_t available(uint64_t length, off_t offset, size_t size)
{
    return (uint64_t)offset < length ? MIN(size, length - (uint64_t)offset) : 0;
}

/* Once a read is answered its file may be released on another thread, so both hold what they read from. */
static void read_virtual(fuse_req_t request, Entry *opened, size_t size, off_t offset)
{
    entry_retain(opened);
    SCOPED(entry) Entry *entry = opened;
    const Mount *mount = fuse_req_userdata(request);
    Reply reply = {request, available((uint64_t)entry->stat.st_size, offset, size)};
    Error error;
    if (!reply.size)
        fuse_reply_buf(request, NULL, 0);
    else if (!recipe_read(mount->runtime, &entry->content, (uint64_t)offset, reply.size, reply_pieces, &reply,
                          &error))
        reply_error(reply.request, &error);
}

static void read_control(fuse_req_t request, const char *text, size_t size, off_t offset)
{
    size = available(strlen(text), offset, size);
    char *part = strndup(size ? text + offset : "", size);
    if (part)
        fuse_reply_buf(request, part, size);
    else
        fuse_reply_err(request, ENOMEM);
    free(part);
}

static void on_read(fuse_req_t request, fuse_ino_t id, size_t size, off_t offset, struct fuse_file_info *file)
{
    (void)id;
    const Handle *handle = handle_of(file);
    if (handle->entry) {
        load_note_read(handle->load);
        read_virtual(request, handle->entry, size, offset);
    } else if (handle->text) {
        read_control(request, handle->text, size, offset);
    } else {
        struct fuse_bufvec range = FUSE_BUFVEC_INIT(size);
        range.buf[0].flags = FUSE_BUF_IS_FD | FUSE_BUF_FD_SEEK | FUSE_BUF_FD_RETRY;
        range.buf[0].fd = handle->fd;
        range.buf[0].pos = offset;
        fuse_reply_data(request, &range, 0);
    }
}

void add_read_operations(struct fuse_lowlevel_ops *operations)
{
    operations->open = on_open;
    operations->read = on_read;
}
