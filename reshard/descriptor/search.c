#include "reshard/descriptor/search.h"

#include "reshard/base/pattern.h"
#include "reshard/store/json_names.h"

/* Outside the source, the search ends this many folders above the shards. */
enum { OUTER_LEVELS = 2 };

/* Another type changes how the files are presented, so it must lie close to them and be in the view. */
static bool may_describe(const Object *json, bool is_close)
{
    return is_close || descriptor_has_type(json, "Megatron");
}

static void search_file(Folder *folder, Arena *scratch, const Home *home, const char *file)
{
    Arena *arena = folder->arena;
    DescriptorSearch *search = folder->descriptors;
    const char *path = path_join(scratch, home->from_shards, file);
    const char *name = path_join(scratch, folder->relative, path);
    Probe probe = descriptor_probe(scratch, folder->site, home->path, file, name);
    if (probe.kind == PROBE_OTHER ||
        (probe.kind == PROBE_UNKNOWN && !home->is_in_source && !is_descriptor_name(file)))
        return;
    if (probe.has_version && home_is_near(home) && home->is_in_source)
        refuse("%s; it looks like a DeepSpeed descriptor, so fix it or move it away", probe.problem);

    const char *shard =
        probe.json ? descriptor_first_shard(scratch, folder->site, home->path, probe.json) : NULL;
    if (shard && !strcmp(path_parent(scratch, shard), folder->path) &&
        may_describe(probe.json, home_is_near(home) && home->is_in_source)) {
        search->is_in_source |= home->is_in_source;
        descriptor_add(folder, &search->found, home->path, arena_strdup(arena, path));
        return;
    }
    Suspect suspect = {.name = arena_strdup(arena, name), .home = *home, .kind = probe.kind};
    Resolved resolved;
    if (probe.problem)
        suspect.problem = arena_strdup(arena, probe.problem);
    if (shard)
        suspect.listed = arena_strdup(arena, descriptor_first_listed(probe.json));
    if (shard && object_get(probe.json, "version"))
        suspect.version = object_detach(arena, object_get(probe.json, "version"), NULL);
    if (shard && site_resolve(scratch, folder->site, home->path, shard, &resolved))
        suspect.shard = arena_strdup(arena, resolved.path);
    PUSH(arena, search->suspects, suspect);
}

static void search_home(Folder *folder, const Home *home)
{
    Arena *scratch = arena_child(folder->arena);
    Arena *listing = arena_child(folder->arena);
    Strings files = {0};
    Resolved resolved;
    if (!home->level)
        FOR_EACH(name, folder->names)
            PUSH(listing, files, name->name);
    else if (site_resolve(listing, folder->site, home->path, ".", &resolved))
        files = json_names(listing, &resolved);
    FOR_EACH(file, files) {
        if (!pattern_match("*.json", *file, NULL))
            continue;
        search_file(folder, scratch, home, *file);
        arena_clear(scratch);
    }
    arena_clear(listing);
}

static void search_above(Folder *folder)
{
    Arena *arena = folder->arena;
    const char *root = folder->site->root;
    const DescriptorSearch *search = folder->descriptors;
    for (Home home = {.path = folder->path, .from_shards = ""}; strcmp(home.path, "/") != 0;) {
        const char *path = path_parent(arena, home.path);
        home =
            (Home){path, path_join(arena, home.from_shards, ".."), home.level + 1, path_within(root, path)};
        if (!home.is_in_source && (search->is_in_source || home.level > OUTER_LEVELS))
            break;
        search_home(folder, &home);
    }
    /* The folders that a view shows above a tag are others, if the tag is a link. */
    Resolved shown;
    int level = 1;
    for (const char *relative = folder->relative; *relative; level++) {
        relative = path_parent(arena, relative);
        if (!path_within(path_join(arena, root, relative), folder->path) &&
            site_resolve(arena, folder->site, root, relative, &shown) &&
            !path_within(shown.path, folder->path))
            search_home(folder, &(Home){shown.path, shown.path, level, true});
    }
}

const DescriptorSearch *descriptor_search(Folder *folder, bool goes_up)
{
    if (folder->descriptors)
        return folder->descriptors;
    DescriptorSearch *search = folder->descriptors = NEW(folder->arena, DescriptorSearch);
    if (folder->site->descriptor) {
        search->is_in_source = true;
        descriptor_add(folder, &search->found, folder->path, folder->site->descriptor);
        return search;
    }
    search_home(folder, &(Home){folder->path, "", 0, true});
    if (goes_up)
        search_above(folder);
    return search;
}

const Descriptor *descriptor_find(Folder *folder)
{
    bool has_shards = folder->site->descriptor;
    FOR_EACH(name, folder->names)
        has_shards = has_shards || pattern_match("*.(pt|pth|bin|ckpt)", name->name, NULL);
    return has_shards ? descriptor_search(folder, true)->found : NULL;
}

const char *descriptor_subfolder(Arena *arena, const Folder *folder, const char *name)
{
    const Object *json = descriptor_probe(arena, folder->site, folder->path, name, name).json;
    const char *shard = json ? descriptor_first_shard(arena, folder->site, folder->path, json) : NULL;
    const char *below = shard ? path_within(folder->path, path_parent(arena, shard)) : NULL;
    bool exists = below && folder_name(folder, arena_copy(arena, below, strcspn(below, "/")));
    return exists && may_describe(json, !strchr(below, '/')) ? below : NULL;
}
