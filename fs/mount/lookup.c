#include "fs/mount/lookup.h"

#include <stdio.h>
#include <string.h>

#include "fs/base/fail.h"
#include "fs/base/pathname.h"
#include "fs/base/scope.h"
#include "fs/mount/control.h"
#include "reshard/base/map.h"

/* Readers size their buffers by this, and a larger one would compute bytes that nobody asked for. */
enum { BLOCK_SIZE = 4096 };

/* The same for a view and a path in every mount, and apart from the numbers of saved files. */
static ino_t inode_of(const View *view, const char *path)
{
    char name[VIEW_NAME_SIZE] = "";
    if (view)
        view_name(view, name);
    uint64_t hashes[] = {hash_bytes(name, strlen(name)), hash_bytes(path, strlen(path))};
    return hash_bytes(hashes, sizeof hashes) >> 2 | UINT64_C(1) << 62;
}

static bool find_in_view(const Mount *mount, const Caller *caller, const View *view, const char *path,
                         Finding *finding, Error *error)
{
    SCOPED(entry) Entry *entry = NULL;
    if (mount->overlay) {
        if (!overlay_find(mount->overlay, caller, path, &finding->stat, &entry, error))
            return false;
    } else {
        entry = engine_stat(mount->engine, view, path, NULL, error);
        if (!entry)
            return false;
        finding->stat = entry->stat;
    }
    finding->kind = S_ISDIR(finding->stat.st_mode) ? NODE_FOLDER : entry ? NODE_VIRTUAL : NODE_SAVED;
    if (finding->kind == NODE_SAVED) {
        finding->generation = finding->stat.st_ino;
        return true;
    }
    finding->generation = entry ? entry->generation : 0;
    finding->stat.st_ino = inode_of(view, path);
    finding->stat.st_blksize = BLOCK_SIZE;
    /* One link tells find(1) that the count says nothing about subfolders. */
    finding->stat.st_nlink = 1;
    return true;
}

static bool check_view(const Mount *mount, const View *view, const char *name, Error *error)
{
    Node *known = nodes_find(mount->nodes, nodes_root(mount->nodes), name);
    if (known)
        node_release(known);
    /* If the newest tag is itself at fault, being half written perhaps, the older ones must stay in reach. */
    if (known || engine_check(mount->engine, view, error) || !engine_check(mount->engine, NULL, &(Error){0}))
        return true;
    return error_set(error, EINVAL, "%s: %s", name, error->message);
}

static bool find_view(const Mount *mount, const char *name, View *view, Finding *finding, Error *error)
{
    finding->view = view;
    return view_parse(name, view, error) && check_view(mount, view, name, error) &&
           find_in_view(mount, NULL, view, "", finding, error);
}

static bool find_control(const char *name, const char *path, Finding *finding, Error *error)
{
    if (!control_stat(name, &finding->stat, error))
        return false;
    finding->kind = NODE_CONTROL;
    finding->stat.st_ino = inode_of(NULL, path);
    return true;
}

Node *lookup_name(const Mount *mount, const Caller *caller, Node *parent, const char *name, Error *error)
{
    char path[PATH_MAX];
    if (!node_path(parent, name, path, error))
        return NULL;
    View view;
    Finding finding = {0};
    bool found;
    if (node_kind(parent) == NODE_CONTROL)
        found = find_control(name, path, &finding, error);
    else if (parent == nodes_root(mount->nodes) && !strcmp(name, CONTROL_FOLDER))
        found = find_control("", path, &finding, error);
    else if (node_kind(parent) == NODE_VIEWS)
        found = find_view(mount, name, &view, &finding, error);
    else
        found = find_in_view(mount, caller, node_view(parent), path, &finding, error);

    Node *node = found ? nodes_remember(mount->nodes, parent, name, &finding) : NULL;
    if (found && !node)
        fail(error, ENOMEM);
    return node;
}

static bool stat_folder(const Mount *mount, Node *node, struct stat *stat, Error *error)
{
    static const View unchanged;
    const View *view = node_view(node) ? node_view(node) : &unchanged;
    bool is_root = node == nodes_root(mount->nodes);
    char path[PATH_MAX];
    Finding finding = {0};
    if (!node_path(node, "", path, error) || !find_in_view(mount, NULL, view, path, &finding, error)) {
        /* A folder that is gone can still be open, or be someone's working folder. */
        *stat = node_stat(node);
        stat->st_nlink = 0;
        return error->code == ENOENT && !is_root;
    }
    *stat = finding.stat;
    if (!is_root)
        stat->st_ino = node_stat(node).st_ino;
    return finding.kind == NODE_FOLDER || fail(error, ESTALE);
}

bool lookup_stat(const Mount *mount, Node *node, struct stat *stat, Error *error)
{
    if (node_kind(node) == NODE_FOLDER || node_kind(node) == NODE_VIEWS)
        return stat_folder(mount, node, stat, error);
    if (node_kind(node) == NODE_SAVED) {
        SCOPED(fd) int fd = lookup_reach(mount, node, error);
        return fd >= 0 && succeeded(fstat(fd, stat), error);
    }
    *stat = node_stat(node);
    return true;
}

static bool list_views(const Mount *mount, Listing *listing, Error *error)
{
    int sizes[MAX_RANKS];
    size_t count;
    if (!engine_sizes(mount->engine, sizes, &count, error))
        return false;
    for (size_t i = 0; i < count; i++) {
        View view = {.mp = sizes[i]};
        char name[VIEW_NAME_SIZE];
        view_name(&view, name);
        if (!listing_add(listing, name, S_IFDIR, inode_of(&view, ""), error))
            return false;
    }
    return true;
}

static bool list_names(const Mount *mount, const Caller *caller, Node *folder, const char *path,
                       Listing *listing, Error *error)
{
    if (node_kind(folder) == NODE_CONTROL)
        return control_list(listing, error);
    if (node_kind(folder) == NODE_VIEWS)
        return list_views(mount, listing, error);
    if (mount->overlay)
        return overlay_list(mount->overlay, caller, path, listing, error);
    return listing_add_view(listing, mount->engine, node_view(folder), path, error);
}

bool lookup_list(const Mount *mount, const Caller *caller, Node *folder, Listing *listing, Error *error)
{
    const View *view = node_kind(folder) == NODE_CONTROL ? NULL : node_view(folder);
    char path[PATH_MAX];
    char other[PATH_MAX];
    if (!node_path(folder, "", path, error) ||
        !listing_add(listing, ".", S_IFDIR, inode_of(view, path), error) ||
        !listing_add(listing, "..", S_IFDIR, inode_of(view, pathname_parent(other, path)), error) ||
        !list_names(mount, caller, folder, path, listing, error))
        return false;
    FOR_EACH(listed, *listing) {
        if (listed->inode)
            continue;
        if (!pathname_join(other, path, listed->name, error))
            return false;
        listed->inode = inode_of(view, other);
    }
    return true;
}

/* ESTALE makes the kernel look the name up afresh, and try once more with what it finds. */
static void go_stale_if_gone(Error *error)
{
    if (error->code == ENOENT)
        fail(error, ESTALE);
}

static Entry *trace_entry(const Mount *mount, Node *node, char path[PATH_MAX], Origin *origin, Error *error)
{
    Entry *entry = NULL;
    if (node_path(node, "", path, error))
        entry = engine_trace(mount->engine, node_view(node), path, origin, error);
    if (!entry) {
        go_stale_if_gone(error);
        return NULL;
    }
    if (entry->generation == node_generation(node) && entry_is_current(entry))
        return entry;
    entry_release(entry);
    fail(error, ESTALE);
    return NULL;
}

Entry *lookup_entry(const Mount *mount, Node *node, Error *error)
{
    char path[PATH_MAX];
    return trace_entry(mount, node, path, NULL, error);
}

Entry *lookup_entry_to_read(const Mount *mount, Node *node, Load **load, Error *error)
{
    char path[PATH_MAX];
    Origin origin;
    Entry *entry = trace_entry(mount, node, path, &origin, error);
    Opening opening = {mount->engine, mount->runtime, node_view(node), path, entry, &origin};
    if (!entry || loads_admit(&mount->handles->loads, &opening, load, error))
        return entry;
    entry_release(entry);
    return NULL;
}

static int reach_by_name(const Mount *mount, Node *node, Error *error)
{
    char path[PATH_MAX];
    SCOPED(fd) int fd = node_path(node, "", path, error) ? overlay_reach(mount->overlay, path, error) : -1;
    struct stat stat;
    if (fd < 0 || !succeeded(fstat(fd, &stat), error)) {
        go_stale_if_gone(error);
        return -1;
    }
    if (stat.st_ino == node_generation(node) && (stat.st_mode & S_IFMT) == (node_stat(node).st_mode & S_IFMT))
        return take_fd(&fd);
    fail(error, ESTALE);
    return -1;
}

int lookup_reach(const Mount *mount, Node *node, Error *error)
{
    int fd = node_pinned(node);
    if (fd < 0)
        fd = reach_by_name(mount, node, error);
    /* A rename that has replaced it meanwhile has pinned it. */
    return fd < 0 ? node_pinned(node) : fd;
}
