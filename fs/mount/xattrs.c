/* Extended attributes: what a virtual file is made from. */
#include <linux/limits.h>
#include <string.h>

#include "fs/base/scope.h"
#include "fs/mount/operations.h"

/* Only a shard has the last. */
#define VIEW_ATTRIBUTE "user.ckptfs.view"
#define SOURCES_ATTRIBUTE "user.ckptfs.sources"
#define RANK_ATTRIBUTE "user.ckptfs.rank"

static void reply_value(fuse_req_t request, const char *value, size_t length, size_t room)
{
    if (!room)
        fuse_reply_xattr(request, length);
    else if (length > room)
        fuse_reply_err(request, ERANGE);
    else
        fuse_reply_buf(request, value, length);
}

/* One a line. Where they pass the kernel's limit for a value, the last line is "...". */
static void reply_sources(fuse_req_t request, Strings sources, size_t room)
{
    static const char more[] = "...\n";
    char text[XATTR_SIZE_MAX];
    char *end = text;
    FOR_EACH(source, sources) {
        if (strlen(*source) + sizeof more >= (size_t)(text + sizeof text - end)) {
            end = stpcpy(end, more);
            break;
        }
        end = stpcpy(stpcpy(end, *source), "\n");
    }
    reply_value(request, text, end > text ? (size_t)(end - text) - 1 : 0, room);
}

static void on_getxattr(fuse_req_t request, fuse_ino_t id, const char *name, size_t room)
{
    const Mount *mount = fuse_req_userdata(request);
    Node *node = node_of(mount, id);
    bool wants_rank = !strcmp(name, RANK_ATTRIBUTE);
    bool wants_sources = !strcmp(name, SOURCES_ATTRIBUTE);
    if (node_kind(node) != NODE_VIRTUAL || !(wants_rank || wants_sources || !strcmp(name, VIEW_ATTRIBUTE))) {
        fuse_reply_err(request, ENODATA);
        return;
    }
    Error error;
    SCOPED(entry) Entry *entry = lookup_entry(mount, node, &error);
    char view[VIEW_NAME_SIZE];
    view_name(node_view(node), view);
    if (!entry)
        reply_error(request, &error);
    else if (wants_sources)
        reply_sources(request, entry->sources, room);
    else if (!wants_rank)
        reply_value(request, view, strlen(view), room);
    else if (entry->rank)
        reply_value(request, entry->rank, strlen(entry->rank), room);
    else
        fuse_reply_err(request, ENODATA);
}

static void on_listxattr(fuse_req_t request, fuse_ino_t id, size_t room)
{
    static const char names[] = VIEW_ATTRIBUTE "\0" SOURCES_ATTRIBUTE "\0" RANK_ATTRIBUTE;
    const Mount *mount = fuse_req_userdata(request);
    Node *node = node_of(mount, id);
    Error error;
    SCOPED(entry) Entry *entry = node_kind(node) == NODE_VIRTUAL ? lookup_entry(mount, node, &error) : NULL;
    if (entry)
        reply_value(request, names, sizeof names - (entry->rank ? 0 : sizeof RANK_ATTRIBUTE), room);
    else if (node_kind(node) == NODE_VIRTUAL)
        reply_error(request, &error);
    else
        reply_value(request, names, 0, room);
}

void add_xattr_operations(struct fuse_lowlevel_ops *operations)
{
    operations->getxattr = on_getxattr;
    operations->listxattr = on_listxattr;
}
