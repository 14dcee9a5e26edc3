#include "reshard/layout/ranks/shard_names.h"

/* These end as shards do, so a pattern with a free prefix would take them. */
static bool is_companion(const Catalog *catalog, const char *name)
{
    return pattern_match_any(&catalog->weight_files, name, NULL) ||
           pattern_match("*zero_pp_rank_{dp}_*", name, NULL);
}

static bool is_shard(Folder *folder, const char *pattern, const char *name, Match *match)
{
    const char *below = strchr(pattern, '/');
    const char *path = below ? arena_printf(folder->arena, "%s%s", name, below) : name;
    if (!pattern_match(pattern, path, match) || match_number(match, "rank") < 0 ||
        strcmp(path, match_renumber(folder->arena, match, "rank", match_number(match, "rank"))) != 0)
        return false;
    if (*pattern == '*' && is_companion(folder->site->catalog, name))
        return false;
    return !below || folder_neighbour(folder, path)->exists;
}

const char *shard_pattern(Folder *folder, const char *name, Match *match)
{
    const Catalog *catalog = folder->site->catalog;
    FOR_EACH(pattern, catalog->shards)
        if (is_shard(folder, *pattern, name, match))
            return *pattern;
    const char *own = catalog->chosen_in_ranks ? catalog->chosen_in_ranks->shards.items[0] : NULL;
    return own && is_shard(folder, own, name, match) ? own : NULL;
}
