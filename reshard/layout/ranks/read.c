#include "reshard/base/pattern.h"
#include "reshard/descriptor/descriptor.h"
#include "reshard/layout/autotp/autotp.h"
#include "reshard/layout/ranks/own_ranks.h"
#include "reshard/layout/ranks/ranks.h"
#include "reshard/layout/ranks/shard_names.h"

/* What a view calls shards that a descriptor lists under names of no known pattern. */
static const char DEFAULT_NAME[] = "mp_rank_00_model_states.pt";

/* ---- Finding ---- */

static Checkpoint *add_checkpoint(Folder *folder, const char *pattern, const Match *name)
{
    Checkpoint *checkpoint =
        checkpoint_add(folder, &ranks_reader, arena_copy(folder->arena, name, sizeof *name));
    checkpoint->pattern = pattern;
    const Family *chosen = folder->site->catalog->chosen_in_ranks;
    if (chosen && strings_contain(&chosen->shards, pattern))
        PUSH(folder->arena, checkpoint->nominees, chosen);
    return checkpoint;
}

static void add_described(Folder *folder, const Descriptor *descriptor)
{
    Match name;
    const char *pattern = shard_pattern(folder, path_base(descriptor->shards.items[0]), &name);
    if (!pattern)
        pattern_match(DEEPSPEED_SHARDS, DEFAULT_NAME, &name);
    Checkpoint *checkpoint = add_checkpoint(folder, pattern ? pattern : DEEPSPEED_SHARDS, &name);
    checkpoint->model.templates.descriptor = descriptor;
    checkpoint->model.sizes.mp = (int)descriptor->shards.count;
    if (!object_is_none(object_get(descriptor->json, "version")))
        object_set(folder->arena, checkpoint->model.given, "descriptor_version",
                   object_get(descriptor->json, "version"));
    FOR_EACH(shard, descriptor->shards)
        folder_claim(folder, *shard);
}

static void find_ranks(Folder *folder)
{
    const Descriptor *descriptor = descriptor_find(folder);
    if (descriptor) {
        add_described(folder, descriptor);
        return;
    }
    Map by_first_name = {0};
    FOR_EACH(name, folder->names) {
        Match match;
        const char *pattern = name->name[0] == '.' ? NULL : shard_pattern(folder, name->name, &match);
        if (!pattern)
            continue;
        const char *first = match_renumber(folder->arena, &match, "rank", 0);
        Checkpoint *checkpoint = map_get(&by_first_name, first);
        if (!checkpoint)
            map_set(folder->arena, &by_first_name, first,
                    checkpoint = add_checkpoint(folder, pattern, &match));
        size_include_rank(&checkpoint->model.sizes.mp, match_number(&match, "rank"), folder, name->name);
        name->claimed = true;
    }
}

/* ---- Reading ---- */

static bool holds_tensors(const Object *dict, int depth)
{
    if (!object_is_mapping(dict) || depth == 0)
        return false;
    FOR_EACH(member, dict->members)
        if (object_as_tensor(member->value) || holds_tensors(member->value, depth - 1))
            return true;
    return false;
}

/* The family is not known yet, so any that names its shards this way has a say. */
static const char *weights_key(const Checkpoint *checkpoint, const ShardSet *set)
{
    enum { DEEPEST_WEIGHTS = 4 };
    const Object *root = set->shards[0].graph.root;
    const char *found = NULL;
    /* A nominee is a family of other files, whose weights own_ranks_weights() finds. */
    Families candidates = checkpoint->nominees.count ? (Families){0} : checkpoint_candidates(checkpoint);
    FOR_EACH(family, candidates) {
        FOR_EACH(key, (*family)->weights) {
            if (!holds_tensors(object_path(root, *key), DEEPEST_WEIGHTS))
                continue;
            if (found && object_path(root, found) != object_path(root, *key))
                refuse(
                    "%s has tensors under both `%s` and `%s`; say which are the model's with \"weights\" in "
                    "rules=FILE",
                    set->names[0], found, *key);
            found = found ? found : *key;
        }
    }
    found = found ? found : own_ranks_weights(checkpoint->folder->arena, root);
    if (!found && !holds_tensors(root, 1))
        refuse(
            "%s holds no weights, neither bare nor under `module` or `model`; if they are under another key, "
            "name it with \"weights\" in rules=FILE",
            set->names[0]);
    return found;
}

static void read_ranks(Checkpoint *checkpoint)
{
    Arena *arena = checkpoint->folder->arena;
    const Match *name = checkpoint->model.templates.own; /* of one shard */
    Strings files = checkpoint->model.templates.descriptor ? checkpoint->model.templates.descriptor->shards
                                                           : (Strings){0};
    while (files.count < (size_t)checkpoint->model.sizes.mp)
        PUSH(arena, files, match_renumber(arena, name, "rank", (int64_t)files.count));

    ShardSet *set = checkpoint_open(checkpoint, files.items, checkpoint->model.sizes.mp);
    own_ranks_require(checkpoint, set);
    const char *weights = weights_key(checkpoint, set);
    model_add_weights(arena, &checkpoint->model, set, weights, "");
    RankTemplates *templates = rank_templates_new(arena, set, weights);
    templates->name = *name;
    checkpoint->model.templates.ranks = templates;
    own_ranks_nominate(checkpoint);
    checkpoint_identify(checkpoint);
    templates->companions = companions_open(checkpoint, name);
    Experts *experts = checkpoint->pattern && !strcmp(checkpoint->pattern, DEEPSPEED_SHARDS)
                           ? experts_open(checkpoint, set)
                           : NULL;
    templates->experts = experts;
    autotp_read(checkpoint, set);
    checkpoint_join(checkpoint);
    companions_read(checkpoint, templates->companions);
    if (experts)
        experts_read_optimizer(checkpoint, experts);
    else
        templates->optimizer = zero_read(checkpoint, set, named_params(arena, set), 0);
}

const Reader ranks_reader = {.layout = "ranks", .find = find_ranks, .read = read_ranks};
