/* Files that a subfolder's checkpoint rewrites: its descriptors, and a configuration that tags share. */
#include "reshard/descriptor/descriptor.h"
#include "reshard/store/yaml_folder.h"
#include "reshard/tree/tree.h"

static void take_stand_in(Request *request, PathEnd *end, Scan owner, const char *path)
{
    end->presentation = tree_present(request, owner);
    end->virtual = map_get(&end->presentation->by_path, path);
}

/* A configuration that all the tags of `home` share follows the newest. */
static void follow_newest(Request *request, PathEnd *end, Scan home, const char *path)
{
    const char *newest = tree_newest_child(request->arena, home.folder);
    if (newest && *newest && !strchr(newest, '/'))
        take_stand_in(request, end, tree_descend(request, home, newest), path);
}

/* `shards` is the path from `home` to the folder that the descriptor `name` describes. */
static void follow_descriptor(Request *request, PathEnd *end, Scan home, const char *shards, const char *name)
{
    const char *step = arena_copy(request->arena, shards, strcspn(shards, "/"));
    const char *path = arena_printf(request->arena, "../%s", name);
    const Name *entry = folder_name(home.folder, step);
    if (!entry || entry->kind != NAME_FOLDER || entry->claimed)
        return;
    Scan scan = tree_descend(request, home, step);
    if (shards[strlen(step)]) {
        follow_descriptor(request, end, scan, shards + strlen(step) + 1, path);
        return;
    }
    /* A scan does not watch the folders above it, so it may be older than the descriptor. */
    if (!map_get(scan.summary ? &scan.summary->by_path : &scan.folder->neighbours, path)) {
        item_forget(scan.item);
        scan = tree_descend(request, home, step);
    }
    take_stand_in(request, end, scan, path);
}

void tree_find_stand_in(Request *request, PathEnd *end, Scan above)
{
    Arena *arena = request->arena;
    const Folder *folder = end->scan.folder;
    const Catalog *catalog = folder->site->catalog;
    const char *name = end->name->name;
    if (end->name->kind != NAME_FILE || folder->site->descriptor)
        return;
    const char *path = arena_printf(arena, "../%s", name);
    const char *described = descriptor_subfolder(arena, folder, name);
    const char *as_yaml_folder = arena_printf(arena, "%s/", path_base(folder->relative));
    if (described)
        follow_descriptor(request, end, end->scan, described, name);
    else if (above.folder && is_yaml_file(name) && strings_contain(&catalog->configs, as_yaml_folder))
        follow_newest(request, end, above, arena_printf(arena, "../%s%s", as_yaml_folder, name));
    else if (strings_contain(&catalog->configs, path))
        follow_newest(request, end, end->scan, path);
}
