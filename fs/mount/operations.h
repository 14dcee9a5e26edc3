/* The FUSE operations, in groups, and what they share. A session's user data is its Mount. */
#pragma once

#include <fuse_lowlevel.h>

#include "fs/mount/lookup.h"

void add_name_operations(struct fuse_lowlevel_ops *operations);       /* look-ups, attributes, listings */
void add_xattr_operations(struct fuse_lowlevel_ops *operations);      /* extended attributes */
void add_read_operations(struct fuse_lowlevel_ops *operations);       /* open and read */
void add_write_operations(struct fuse_lowlevel_ops *operations);      /* only with save= */
void add_head_start_operations(struct fuse_lowlevel_ops *operations); /* see head_start.h */

/* NOLINTBEGIN(performance-no-int-to-ptr): node ids and file handles are addresses. */
static inline Handle *handle_of(const struct fuse_file_info *file)
{
    return (Handle *)(uintptr_t)file->fh;
}

static inline Node *node_of(const Mount *mount, fuse_ino_t id)
{
    return id == FUSE_ROOT_ID ? nodes_root(mount->nodes) : (Node *)(uintptr_t)id;
}
/* NOLINTEND(performance-no-int-to-ptr) */

/* Who asks. Only an overlay needs the groups, so they are left out without one. */
void caller_of(fuse_req_t request, Caller *caller);

/* Gives the reader the errno, and logs the message unless there is none or the name is merely absent.
 * `request` is NULL if it has been answered already. */
void reply_error(fuse_req_t request, const Error *error);

/* Each looks at the tree afresh, and answers with that or with its error. */
void reply_lookup(fuse_req_t request, Node *parent, const char *name);
void reply_stat(fuse_req_t request, Node *node);

/* How a look-up describes a node to the kernel. */
struct fuse_entry_param describe_node(const Mount *mount, Node *node);

/* Answers an open with `handle` if it was `opened`, and otherwise closes that and answers with the error. */
void reply_open(fuse_req_t request, struct fuse_file_info *file, Handle *handle, bool opened,
                const Error *error);

/* What cannot be read cannot be mapped either, so a second copy in the page cache would serve nobody. */
static inline bool saved_file_is_direct(const struct fuse_file_info *file)
{
    return (file->flags & O_ACCMODE) == O_WRONLY;
}
