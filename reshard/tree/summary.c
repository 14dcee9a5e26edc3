/* What is kept of a presentation once its plans are dropped. */
#include "reshard/tree/tree.h"

static const Virtual *copy_virtual(Arena *arena, const Virtual *virtual, const struct stat *access)
{
    Virtual *copy = arena_copy(arena, virtual, sizeof *virtual);
    copy->path = arena_strdup(arena, virtual->path);
    copy->file = NULL;
    copy->access = access ? access : arena_copy(arena, virtual->access, sizeof *access);
    copy->rank = virtual->rank ? arena_strdup(arena, virtual->rank) : NULL;
    return copy;
}

const Presentation *presentation_summary(Arena *arena, const Presentation *presentation)
{
    Presentation *summary = NEW(arena, Presentation);
    *summary = (Presentation){
        .folder = folder_closed(arena, presentation->folder),
        .shard_count = presentation->shard_count,
        .reader = presentation->reader,
        .saved_sizes = presentation->saved_sizes,
        .sizes = presentation->sizes,
        .shards_in = presentation->shards_in,
        .outdated = {strings_copy(arena, &presentation->outdated.names),
                     strings_copy(arena, &presentation->outdated.patterns)},
        .descriptors = strings_copy(arena, &presentation->descriptors),
        .generation = presentation->generation,
        .version = presentation->version,
    };
    RESERVE(arena, summary->virtuals, presentation->virtuals.count);
    FOR_EACH(virtual, presentation->virtuals) {
        bool is_like_folder = (*virtual)->access == &presentation->folder->access;
        const Virtual *copy = copy_virtual(arena, *virtual, is_like_folder ? &summary->folder->access : NULL);
        map_set(arena, &summary->by_path, copy->path, (void *)copy);
        PUSH(arena, summary->virtuals, copy);
    }
    return summary;
}
