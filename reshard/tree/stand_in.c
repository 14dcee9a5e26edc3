/* Files that a subfolder's checkpoint rewrites: its descriptors, and a configuration that tags share. */
#include "reshard/layout/descriptor/descriptor.h"
#include "reshard/store/yaml_folder.h"
#include "reshard/tree/tree.h"

static void take_stand_in(Request *request, Target *target, Scan owner, const char *path)
{
    target->presentation = tree_present(request, owner);
    target->virtual = map_get(&target->presentation->by_path, path);
}

/* A configuration that all the tags of `home` share follows the newest. */
static void follow_newest(Request *request, Target *target, Scan home, const char *path)
{
    const char *newest = tree_newest_child(request->arena, home.folder);
    if (newest && *newest && !strchr(newest, '/'))
        take_stand_in(request, target, tree_descend(request, home, newest), path);
}

/* `shards` is the path from `home` to the folder that the descriptor `name` describes. */
static void follow_descriptor(Request *request, Target *target, Scan home, const char *shards,
                              const char *name)
{
    const char *step = arena_copy(request->arena, shards, strcspn(shards, "/"));
    const char *path = arena_printf(request->arena, "../%s", name);
    const Name *entry = folder_name(home.folder, step);
    if (!entry || entry->kind != NAME_FOLDER || entry->claimed)
        return;
    Scan scan = tree_descend(request, home, step);
    if (shards[strlen(step)]) {
        follow_descriptor(request, target, scan, shards + strlen(step) + 1, path);
        return;
    }
    /* A scan does not watch the folders above it, so it may be older than the descriptor. */
    if (!map_get(scan.summary ? &scan.summary->by_path : &scan.folder->neighbours, path)) {
        item_forget(scan.item);
        scan = tree_descend(request, home, step);
    }
    take_stand_in(request, target, scan, path);
}

void tree_find_stand_in(Request *request, Target *target, Scan above)
{
    Arena *arena = request->arena;
    const Folder *folder = target->scan.folder;
    const Catalog *catalog = folder->site->catalog;
    const char *name = target->name->name;
    if (target->name->kind != NAME_FILE || folder->site->descriptor)
        return;
    const char *path = arena_printf(arena, "../%s", name);
    const char *described = descriptor_subfolder(arena, folder, name);
    const char *as_yaml_folder = arena_printf(arena, "%s/", path_base(folder->relative));
    if (described)
        follow_descriptor(request, target, target->scan, described, name);
    else if (above.folder && is_yaml_file(name) && strings_contain(&catalog->configs, as_yaml_folder))
        follow_newest(request, target, above, arena_printf(arena, "../%s%s", as_yaml_folder, name));
    else if (strings_contain(&catalog->configs, path))
        follow_newest(request, target, target->scan, path);
}
