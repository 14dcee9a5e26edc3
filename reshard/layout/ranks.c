/* Checkpoints with one file a tensor-parallel rank, such as mp_rank_XX_model_states.pt. */
#include "reshard/family/pattern.h"
#include "reshard/layout/companions.h"
#include "reshard/layout/layout.h"
#include "reshard/layout/shard_names.h"
#include "reshard/optimizer/optimizer.h"
#include "reshard/scan/descriptor.h"
#include "reshard/view/rewrite.h"
#include "reshard/view/writer.h"

/* What a view calls shards that a descriptor lists under names of no known pattern. */
static const char DEFAULT_PATTERN[] = "mp_rank_{rank:02}_model_states.pt";
static const char DEFAULT_NAME[] = "mp_rank_00_model_states.pt";

typedef struct {
    Match name;          /* of one shard; the others differ in {rank} */
    const char *weights; /* the key that holds them, or NULL if they are bare */
    const StageState *optimizer;
    Companions *companions;
} Ranks;

/* ---- Finding ---- */

static Checkpoint *add_checkpoint(Folder *folder, const char *pattern, const Match *name)
{
    Ranks *ranks = NEW(folder->arena, Ranks);
    ranks->name = *name;
    Checkpoint *checkpoint = checkpoint_add(folder, &ranks_layout, ranks);
    checkpoint->pattern = pattern;
    return checkpoint;
}

static void add_described(Folder *folder, const Descriptor *descriptor)
{
    Match name;
    const char *pattern = shard_pattern(folder, path_base(descriptor->shards.items[0]), &name);
    if (!pattern)
        pattern_match(DEFAULT_PATTERN, DEFAULT_NAME, &name);
    Checkpoint *checkpoint = add_checkpoint(folder, pattern ? pattern : DEFAULT_PATTERN, &name);
    checkpoint->descriptor = descriptor;
    checkpoint->sizes.mp = (int)descriptor->shards.count;
    if (!object_is_none(object_get(descriptor->json, "version")))
        object_set(folder->arena, checkpoint->given, "descriptor_version",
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
        int64_t rank = match_number(&match, "rank");
        if (rank >= MAX_RANKS)
            refuse("%s%s: a checkpoint may have at most %d ranks", folder->label, name->name, MAX_RANKS);
        if (rank >= checkpoint->sizes.mp)
            checkpoint->sizes.mp = (int)rank + 1;
        name->claimed = true;
    }
}

/* ---- Reading ---- */

static const char *shard_name(Arena *arena, const Checkpoint *checkpoint, int rank)
{
    return match_renumber(arena, &((const Ranks *)checkpoint->state)->name, "rank", rank);
}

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
    const Object *root = set->shards[0].document.root;
    const char *found = NULL;
    FOR_EACH(family, checkpoint->folder->site->catalog->families) {
        if (!checkpoint_may_be(checkpoint, *family))
            continue;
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
    Ranks *ranks = checkpoint->state;
    Strings files = checkpoint->descriptor ? checkpoint->descriptor->shards : (Strings){0};
    while (files.count < (size_t)checkpoint->sizes.mp)
        PUSH(arena, files, shard_name(arena, checkpoint, (int)files.count));

    ShardSet *set = checkpoint_open(checkpoint, files.items, checkpoint->sizes.mp);
    ranks->weights = weights_key(checkpoint, set);
    model_gather(arena, &checkpoint->model, set, ranks->weights, NULL);
    checkpoint_identify(checkpoint);
    ranks->companions = companions_open(checkpoint, &ranks->name);
    checkpoint_lift(checkpoint);
    companions_read(checkpoint, ranks->companions);
    ranks->optimizer =
        optimizer_read(checkpoint, &(OptimizerSource){set, "optimizer", holdings_of(arena, set), 0});
}

static void adopt_ranks(Checkpoint *checkpoint)
{
    Arena *arena = checkpoint->folder->arena;
    const Family *family = checkpoint->family;
    Ranks *ranks = checkpoint->state = NEW(arena, Ranks);
    Match first;
    pattern_match("{rank}", "0", &first);
    pattern_match(family->shards.items[0], pattern_fill(arena, family->shards.items[0], &first),
                  &ranks->name);
    ranks->weights = family->weights.count ? family->weights.items[0] : NULL;
}

/* ---- Placing ---- */

static const Recipe *build_shard(Arena *arena, const VirtualFile *file)
{
    const ShardSet *set = file->subject;
    const Ranks *ranks = file->plan->checkpoint->state;
    Writer *writer = writer_begin(arena, file->plan, set, file->place.mp);
    Object *weights = writer_weights(writer, ranks->weights);
    FOR_EACH(param, set->params)
        writer_put(writer, weights, *param, NULL);
    optimizer_put(writer, file->plan->state);
    return writer_finish(writer);
}

static void place_ranks(Plan *plan)
{
    Arena *arena = plan->arena;
    const Checkpoint *checkpoint = plan->checkpoint;
    const Ranks *ranks = checkpoint->state;
    plan_allow_only(plan, "dp");
    OptimizerTarget target = {.like = ranks->optimizer,
                              .holdings = holdings_of(arena, checkpoint->sets.items[0])};
    plan->state = (void *)optimizer_plan(plan, &target);

    Strings located = {0};
    for (int rank = 0; rank < plan->sizes.mp; rank++) {
        const char *name = shard_name(arena, checkpoint, rank);
        plan_add(plan, (VirtualFile){.path = name,
                                     .build = build_shard,
                                     .subject = checkpoint->sets.items[0],
                                     .place = {.mp = rank},
                                     .rank = arena_printf(arena, "mp=%d", rank)});
        PUSH(arena, located, path_join(arena, plan->location, name));
    }
    companions_place(plan, ranks->companions);
    const Descriptor *descriptor = checkpoint->descriptor;
    if (descriptor)
        plan_add_json(plan, descriptor->file,
                      descriptor_rewrite(arena, descriptor, &located, NULL, plan->sizes.mp),
                      descriptor->file);
}

const Layout ranks_layout = {
    .name = "ranks", .find = find_ranks, .read = read_ranks, .place = place_ranks, .adopt = adopt_ranks};
