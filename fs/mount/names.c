/* Operations on names: look-ups, attributes and listings. */
#include <errno.h>
#include <sys/param.h>

#include "fs/mount/operations.h"
#include "reshard/base/log.h"

/* How long the kernel may trust an answer, in seconds. An open always looks at the source. A save folder may
 * be shared with other nodes, and one write there can hide a whole tag, so with one nothing is trusted. */
static double trusted_for(const Mount *mount)
{
    return mount->overlay ? 0 : 1;
}

void caller_of(fuse_req_t request, Caller *caller)
{
    const Mount *mount = fuse_req_userdata(request);
    const struct fuse_ctx *context = fuse_req_ctx(request);
    caller->uid = context->uid;
    caller->gid = context->gid;
    caller->group_count = 0;
    if (mount->overlay && !caller_is_trusted(caller)) {
        int count = fuse_req_getgroups(request, MAX_GROUPS, caller->groups);
        caller->group_count = MIN(MAX(count, 0), MAX_GROUPS);
    }
}

void reply_error(fuse_req_t request, const Error *error)
{
    if (error->message[0] && error->code != ENOENT)
        log_error(error);
    if (request)
        fuse_reply_err(request, error->code ? error->code : EIO);
}

struct fuse_entry_param describe_node(const Mount *mount, Node *node)
{
    return (struct fuse_entry_param){.ino = (uintptr_t)node,
                                     .attr = node_stat(node),
                                     .attr_timeout = trusted_for(mount),
                                     .entry_timeout = trusted_for(mount)};
}

void reply_lookup(fuse_req_t request, Node *parent, const char *name)
{
    const Mount *mount = fuse_req_userdata(request);
    Caller caller;
    caller_of(request, &caller);
    Error error;
    Node *node = lookup_name(mount, &caller, parent, name, &error);
    if (!node) {
        reply_error(request, &error);
        return;
    }
    struct fuse_entry_param description = describe_node(mount, node);
    if (fuse_reply_entry(request, &description))
        node_release(node);
}

void reply_stat(fuse_req_t request, Node *node)
{
    const Mount *mount = fuse_req_userdata(request);
    Error error;
    struct stat stat;
    if (lookup_stat(mount, node, &stat, &error))
        fuse_reply_attr(request, &stat, trusted_for(mount));
    else
        reply_error(request, &error);
}

void reply_open(fuse_req_t request, struct fuse_file_info *file, Handle *handle, bool opened,
                const Error *error)
{
    const Mount *mount = fuse_req_userdata(request);
    file->fh = (uintptr_t)handle;
    if (!opened)
        reply_error(request, error);
    if (!opened || fuse_reply_open(request, file))
        handle_close(mount->handles, handle);
}

static void on_init(void *mount, struct fuse_conn_info *connection)
{
    (void)mount;
    /* libfuse starts max_write at the most that it and the kernel allow, and that bounds reads too. */
    connection->want |= connection->capable & (FUSE_CAP_PARALLEL_DIROPS | FUSE_CAP_ATOMIC_O_TRUNC);
    connection->want &= ~(unsigned)(FUSE_CAP_HANDLE_KILLPRIV | FUSE_CAP_SPLICE_READ);
#ifdef FUSE_CAP_DIRECT_IO_ALLOW_MMAP
    connection->want |= connection->capable & FUSE_CAP_DIRECT_IO_ALLOW_MMAP;
#endif
}

static void on_lookup(fuse_req_t request, fuse_ino_t parent, const char *name)
{
    reply_lookup(request, node_of(fuse_req_userdata(request), parent), name);
}

static void on_forget(fuse_req_t request, fuse_ino_t id, uint64_t lookups)
{
    const Mount *mount = fuse_req_userdata(request);
    nodes_forget(mount->nodes, node_of(mount, id), lookups);
    fuse_reply_none(request);
}

static void on_getattr(fuse_req_t request, fuse_ino_t id, struct fuse_file_info *file)
{
    (void)file;
    reply_stat(request, node_of(fuse_req_userdata(request), id));
}

static bool list_afresh(fuse_req_t request, Handle *folder, Error *error)
{
    Caller caller;
    caller_of(request, &caller);
    drop_listing(&folder->listing);
    return lookup_list(fuse_req_userdata(request), &caller, folder->node, &folder->listing, error);
}

static void on_opendir(fuse_req_t request, fuse_ino_t id, struct fuse_file_info *file)
{
    const Mount *mount = fuse_req_userdata(request);
    Error error;
    Handle *folder = handle_new(mount->handles, node_of(mount, id), &error);
    reply_open(request, file, folder, folder && list_afresh(request, folder, &error), &error);
}

static void on_readdir(fuse_req_t request, fuse_ino_t id, size_t size, off_t offset,
                       struct fuse_file_info *file)
{
    (void)id;
    Handle *folder = handle_of(file);
    Error error;
    bool rewound = folder->was_read && !offset;
    folder->was_read = true;
    if (rewound && !list_afresh(request, folder, &error)) {
        reply_error(request, &error);
        return;
    }
    char page[32 << 10];
    size = MIN(size, sizeof page);
    size_t used = 0;
    for (size_t i = (size_t)offset; i < folder->listing.count; i++) {
        const Listed *listed = &folder->listing.items[i];
        struct stat stat = {.st_ino = listed->inode, .st_mode = listed->type};
        size_t needed =
            fuse_add_direntry(request, page + used, size - used, listed->name, &stat, (off_t)i + 1);
        if (needed > size - used)
            break;
        used += needed;
    }
    fuse_reply_buf(request, page, used);
}

static void on_release(fuse_req_t request, fuse_ino_t id, struct fuse_file_info *file)
{
    (void)id;
    const Mount *mount = fuse_req_userdata(request);
    handle_close(mount->handles, handle_of(file));
    fuse_reply_err(request, 0);
}

/* The disk that writes go to, or else the source's with no room left. */
static void on_statfs(fuse_req_t request, fuse_ino_t id)
{
    (void)id;
    const Mount *mount = fuse_req_userdata(request);
    struct statvfs disk;
    if (mount->overlay ? fstatvfs(mount->overlay->folder, &disk)
                       : statvfs(engine_root(mount->engine), &disk)) {
        fuse_reply_err(request, errno);
        return;
    }
    if (!mount->overlay)
        disk.f_bavail = 0;
    fuse_reply_statfs(request, &disk);
}

void add_name_operations(struct fuse_lowlevel_ops *operations)
{
    operations->init = on_init;
    operations->lookup = on_lookup;
    operations->forget = on_forget;
    operations->getattr = on_getattr;
    operations->opendir = on_opendir;
    operations->readdir = on_readdir;
    operations->releasedir = on_release;
    operations->release = on_release;
    operations->statfs = on_statfs;
}
