/* What is kept of a scan once its files are closed. */
#include "reshard/store/folder.h"

static Folder *copy_listing(Arena *arena, const Folder *folder, const Site *site)
{
    Folder *copy = NEW(arena, Folder);
    *copy = (Folder){.site = site, .path = arena_strdup(arena, folder->path), .listing = folder->listing};
    return copy;
}

const Folder *folder_closed(Arena *arena, const Folder *folder)
{
    Folder *copy = copy_listing(arena, folder, folder->site);
    copy->relative = arena_strdup(arena, folder->relative);
    copy->label = arena_strdup(arena, folder->label);
    copy->needs = folder->needs;
    copy->access = folder->access;
    RESERVE(arena, copy->names, folder->names.count);
    FOR_EACH(name, folder->names)
        PUSH(arena, copy->names, (Name){arena_strdup(arena, name->name), name->kind, name->claimed});
    FOR_EACH(name, copy->names)
        map_set(arena, &copy->by_name, name->name, name);

    RESERVE(arena, copy->marks, folder->sources.count);
    FOR_EACH(source, folder->sources)
        PUSH(arena, copy->marks, source_mark(arena, *source));
    FOR_EACH(gate, folder->gates)
        PUSH(arena, copy->gates, (Gate){arena_strdup(arena, gate->path), gate->access});
    copy->absent = strings_copy(arena, &folder->absent);
    FOR_EACH(other, folder->listings)
        PUSH(arena, copy->listings,
             copy_listing(arena, *other, arena_copy(arena, (*other)->site, sizeof(Site))));
    return copy;
}
