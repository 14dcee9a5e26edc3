#include "reshard/layout/ranks/own_ranks.h"

#include <sys/param.h>

#include "reshard/base/pattern.h"

/* DeepSpeed's engine may cut the same tensors otherwise (AutoTP), and always saves its own keys too. */
static bool is_own(const Object *root)
{
    return object_get(root, "mp_world_size") && object_get(root, "dp_world_size") &&
           !object_get(root, "ds_version") && !object_get(root, "buffer_names");
}

static const char *find_weights(Arena *arena, const Object *dict, int depth)
{
    if (!object_is_mapping(dict))
        return NULL;
    FOR_EACH(member, dict->members) {
        const char *key = object_text(member->key);
        if (!key || !object_is_mapping(member->value))
            continue;
        const char *below = depth ? find_weights(arena, member->value, depth - 1) : NULL;
        if (below)
            return arena_printf(arena, "%s.%s", key, below);
        if (!depth && pattern_match(WEIGHTS_KEYS, key, NULL))
            return key;
    }
    return NULL;
}

void own_ranks_require(const Checkpoint *checkpoint, const ShardSet *set)
{
    const Family *chosen = checkpoint->folder->site->catalog->chosen_in_ranks;
    if (chosen && strings_contain(&chosen->shards, checkpoint->pattern) && !is_own(set->shards[0].graph.root))
        refuse("%s was not written by ckptfs, and may cut its tensors otherwise than the family %s does; "
               "leave out family=, and describe the cuts in rules=FILE",
               set->names[0], chosen->name);
}

const char *own_ranks_weights(Arena *arena, const Object *root)
{
    const char *path = NULL;
    for (int depth = 0; is_own(root) && !path && depth < WEIGHTS_KEY_DEPTH; depth++)
        path = find_weights(arena, root, depth);
    return path;
}

void own_ranks_nominate(Checkpoint *checkpoint)
{
    const Site *site = checkpoint->folder->site;
    const Catalog *catalog = site->catalog;
    /* unknown=replicate settles what DeepSpeed's families do not cover. */
    if (catalog->chosen || site->options->source.replicate_unknown ||
        !is_own(checkpoint->model.templates.sets.items[0]->shards[0].graph.root))
        return;
    size_t best = 0;
    Families candidates = checkpoint_candidates(checkpoint);
    FOR_EACH(family, candidates)
        if (best < checkpoint->model.params.count) {
            size_t covered = checkpoint_count_covered(checkpoint, *family);
            best = MAX(best, covered);
        }
    if (best == checkpoint->model.params.count)
        return;
    best++;
    candidates = catalog_in_ranks(checkpoint->folder->arena, catalog);
    FOR_EACH(family, candidates) {
        size_t covered = checkpoint_count_covered(checkpoint, *family);
        if (covered > best)
            checkpoint->nominees.count = 0;
        if (covered >= best) {
            best = covered;
            PUSH(checkpoint->folder->arena, checkpoint->nominees, *family);
        }
    }
}
