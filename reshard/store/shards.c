#include "reshard/store/shards.h"

#include "reshard/store/lookahead.h"

ShardSet *shard_set_of(Arena *arena, Object *root, const char *name)
{
    ShardSet *set = NEW(arena, ShardSet);
    *set = (ShardSet){.shards = NEW(arena, Shard), .names = NEW(arena, const char *), .ranks = 1};
    set->shards[0] = (Shard){.file = name, .graph = {root, TORCH_PROTOCOL}};
    set->names[0] = name;
    return set;
}

ShardSet *folder_open_shards(Folder *folder, const char *const *paths, int ranks)
{
    Arena *arena = folder->arena;
    ShardSet *set = NEW(arena, ShardSet);
    set->ranks = ranks;
    set->shards = NEW_ARRAY(arena, Shard, (size_t)ranks);
    set->names = NEW_ARRAY(arena, const char *, (size_t)ranks);
    lookahead_headers(folder, paths, (size_t)ranks);
    for (int rank = 0; rank < ranks; rank++) {
        Source *source = folder_open_source(folder, paths[rank]);
        set->names[rank] = source_name(source);
        set->shards[rank] = (Shard){.file = paths[rank], .source = source};
    }
    Interner interner = {.scratch = arena_child(arena)};
    for (int rank = 0; rank < ranks; rank++) {
        Shard *shard = &set->shards[rank];
        shard->graph =
            torch_read_interned(arena, &interner, recipe_source(arena, shard->source), set->names[rank]);
    }
    arena_clear(interner.scratch);
    return set;
}
