/* Reading Megatron's torch_dist format as the model that a job with one rank would hold.
 *
 *     decoder.layers.mlp.linear_fc1.weight                    [layers, rows, columns]
 *     decoder.layers.mlp.experts.experts.linear_fc1.weight    [layers, experts, rows, columns]
 *     decoder.layers.mlp.linear_fc1._extra_state/shard_3_12   an object: layer 3 of 12
 *
 * A name that already has its layer's or expert's number has no axis for it. The names of the model's
 * entries come from the "torch_dist" section of the rules.
 */
#include <stdlib.h>

#include "reshard/base/pattern.h"
#include "reshard/layout/dcp/distributed.h"
#include "reshard/optimizer/verdict.h"
#include "reshard/pass/rename.h"
#include "reshard/tensor/chunks.h"

typedef struct {
    const char *name;
    const Logical *tensor;
    Object *object;
    const char *kind; /* of optimizer state; else NULL */
} Item;

typedef struct {
    Distributed *saved;
    Arena *scratch;
    const Family *family; /* names the entries; the checkpoint's own is detected from those names */
    VECTOR(Item) items, state;
    BucketEntries buckets;
    const char *problem;  /* why no view can keep the optimizer, or NULL */
    Map listed;           /* by where it is stored, each chunk that has been seen */
    Object *common;       /* what was not sharded */
    Object *rng_states;   /* a DICT of the first stage's, by tensor-parallel rank */
    Object *other_states; /* a DICT of the first rank's */
} Reading;

/* ---- Unstacking ---- */

/* A job saves at least one chunk for each item, so `chunks` bounds what a name can unfold into. */
static void unstack(Reading *reading, Item item, size_t level, size_t chunks)
{
    const char *name = item.name;
    const Logical *tensor = item.tensor;
    const NameMap *stacks = &reading->family->torch_dist.stacks;
    if (level == stacks->count) {
        item.name = name_translate(reading->scratch, &reading->family->torch_dist.modules, name, true);
        if (item.kind)
            PUSH(reading->scratch, reading->state, item);
        else
            PUSH(reading->scratch, reading->items, item);
        return;
    }
    const char *numbered = name;
    if (!name_unstack(reading->scratch, &stacks->items[level], &numbered, 0)) {
        unstack(reading, (Item){numbered, tensor, .kind = item.kind}, level + 1, chunks);
        return;
    }
    int64_t count = tensor->shape.size[0];
    if (!tensor->shape.axes || !count || (uint64_t)count > chunks)
        refuse("%s in %s has the name of a stack of layers or experts, but its shape %s is not saved as one; "
               "load it in Megatron and save it with --ckpt-format torch",
               name, *reading->saved->name, shape_text(reading->scratch, &tensor->shape));
    for (int64_t index = 0; index < count; index++) {
        numbered = name;
        name_unstack(reading->scratch, &stacks->items[level], &numbered, index);
        unstack(reading,
                (Item){numbered, logical_item(reading->saved->arena, tensor, index), .kind = item.kind},
                level + 1, chunks / (size_t)count);
    }
}

/* A view lists some chunks twice, stacked and numbered; the first counts. */
static bool is_second_name(Reading *reading, const DcpEntry *entry)
{
    bool is_second = entry->chunks.count;
    FOR_EACH(chunk, entry->chunks) {
        const uintptr_t place[] = {(uintptr_t)chunk->file, chunk->offset};
        void **first = map_place(reading->scratch, &reading->listed, place, sizeof place);
        const DcpEntry *earlier = *first;
        is_second &= earlier && earlier->shape.axes > entry->shape.axes;
        *first = (void *)entry;
    }
    return is_second;
}

static void read_tensor(Reading *reading, const DcpEntry *entry, const char *name, const char *kind)
{
    if (!is_second_name(reading, entry))
        unstack(reading, (Item){name, distributed_tensor(reading->saved, entry), .kind = kind}, 0,
                entry->chunks.count);
}

/* ---- Objects ---- */

/* Splits "KEY/shard_1.0_2.4" into the key and the place [1, 0]. */
static const char *parse_shard_name(const Reading *reading, const char *name, Shape *place)
{
    const char *slash = strrchr(name, '/');
    if (!slash || !pattern_match("/shard_{first}*_{size}*", slash, NULL))
        refuse("%s in %s is not named as Megatron names an object; restore that file", name,
               *reading->saved->name);
    *place = (Shape){0};
    char *end = strchr(slash, '_');
    do
        place->size[place->axes++] = strtoll(end + 1, &end, 10);
    while (*end == '.' && place->axes < MAX_AXES);
    return arena_copy(reading->scratch, name, (size_t)(slash - name));
}

Object *torch_dist_object(Distributed *saved, const DcpEntry *entry)
{
    Object *list = distributed_object(saved, entry);
    if (!object_is_sequence(list) || list->items.count != 1)
        refuse("%s in %s is not saved as Megatron saves an object; restore that file", entry->name,
               *saved->name);
    return list->items.items[0];
}

static bool is_origin(const Shape *place, int64_t free_axis)
{
    for (int64_t axis = 0; axis < place->axes; axis++)
        if (place->size[axis] && axis != free_axis)
            return false;
    return true;
}

static void read_object(Reading *reading, const DcpEntry *entry)
{
    enum { RNG_RANK_AXIS = 1 };
    Arena *arena = reading->saved->arena;
    Shape place;
    const char *key = parse_shard_name(reading, entry->name, &place);
    if (strchr(key, '.')) {
        if (reading->saved->checkpoint->folder->needs.tensors_only)
            return;
        size_t axis = 0;
        FOR_EACH(stack, reading->family->torch_dist.stacks)
            axis += name_unstack(reading->scratch, stack, &key, place.size[axis]);
        key = name_translate(reading->scratch, &reading->family->torch_dist.modules, key, true);
        PUSH(reading->scratch, reading->items,
             (Item){key, .object = torch_dist_object(reading->saved, entry)});
    } else if (!strcmp(key, "common_state")) {
        reading->common = torch_dist_object(reading->saved, entry);
    } else if (!strcmp(key, "rng_state")) {
        if (is_origin(&place, RNG_RANK_AXIS))
            object_put(arena, reading->rng_states, object_int(arena, place.size[RNG_RANK_AXIS]),
                       torch_dist_object(reading->saved, entry));
    } else if (is_origin(&place, -1) && strcmp(key, "rerun_state_machine_state") != 0) {
        object_set(arena, reading->other_states, key, torch_dist_object(reading->saved, entry));
    }
}

/* ---- The model ---- */

static int position_in_model(const Family *family, const char *name)
{
    return pattern_match_any(&family->first_stage, name, NULL) ? 0
           : pattern_match_any(&family->layers, name, NULL)    ? 1
                                                               : 2;
}

static int compare_items(const void *a, const void *b, void *family)
{
    const char *first = ((const Item *)a)->name;
    const char *second = ((const Item *)b)->name;
    int order = position_in_model(family, first) - position_in_model(family, second);
    return order ? order : strverscmp(first, second);
}

static void add_state(Reading *reading, const Param *param, const Item *item)
{
    Arena *arena = reading->saved->arena;
    if (!param || !param->value.pieces ||
        !shape_equal(&param->value.pieces[0]->shape, &item->tensor->shape)) {
        reading->problem =
            arena_printf(arena, "%s has the optimizer's %s for %s, but no such tensor of that shape",
                         *reading->saved->name, item->kind, item->name);
        return;
    }
    Object *key =
        pattern_match("(param|fp32_param)", item->kind, NULL) ? NULL : object_string(arena, item->kind);
    param_add_state(arena, param, (State){.key = key, on_one_rank(arena, item->tensor)});
}

static void add_items(Reading *reading)
{
    if (!reading->items.count)
        refuse("%s lists no weights; give the folder of a model's checkpoint", *reading->saved->name);
    qsort_r(reading->items.items, reading->items.count, sizeof(Item), compare_items, (void *)reading->family);
    Distributed *saved = reading->saved;
    Model *model = &saved->checkpoint->model;
    Model unstacked = *model;
    FOR_EACH(item, reading->items)
        if (item->tensor || !map_get(&unstacked.by_name, item->name))
            distributed_add(saved, &unstacked, item->name, item->tensor, item->object);
    FOR_EACH(item, reading->state)
        add_state(reading, map_get(&unstacked.by_name, item->name), item);
    names_fuse(&reading->family->torch_dist.model, &(Facts){.arena = saved->arena}, &unstacked, model);
}

/* ---- The templates ---- */

static Object *make_root(Reading *reading)
{
    Arena *arena = reading->saved->arena;
    Folder *folder = reading->saved->checkpoint->folder;
    Object *root = reading->common;
    if (!root)
        root = folder_open_shards(folder, (const char *[]){"common.pt"}, 1)->shards[0].graph.root;
    if (!object_is_mapping(root))
        refuse("%scommon.pt holds no dict; restore that file", folder->label);
    object_update(arena, root, reading->other_states);
    /* content_metadata describes the distributed files, and rerun_state_machine lacks each rank's state. */
    object_remove(arena, root, "content_metadata");
    object_remove(arena, root, "rerun_state_machine");
    object_set(arena, root, "model", object_ordered_dict(arena));
    object_replace(arena, object_get(root, "args"), "ckpt_format", object_string(arena, "torch"));
    object_replace(arena, object_get(root, "args"), "use_dist_ckpt", object_bool(arena, false));
    return root;
}

/* The ranks differ only in their random state. */
static Objects make_roots(Reading *reading, Object *shared)
{
    Arena *arena = reading->saved->arena;
    Objects roots = {0};
    for (int rank = 0; rank < MAX_RANKS && object_at(reading->rng_states, rank); rank++) {
        Object *own = object_update(arena, object_container(arena, OBJECT_DICT), shared);
        object_set(arena, own, "rng_state", object_at(reading->rng_states, rank));
        PUSH(arena, roots, own);
    }
    if (!roots.count)
        PUSH(arena, roots, shared);
    return roots;
}

/* ---- The optimizer ---- */

static void read_optimizer_entry(Reading *reading, const DcpEntry *entry)
{
    Match match;
    reading->saved->checkpoint->optimizer = "torch_dist";
    if (!reading->saved->checkpoint->folder->with_optimizer)
        return;
    if (entry->dtype && pattern_match("*optimizer.state.*.*", entry->name, &match))
        read_tensor(reading, entry, match.captures[2].text,
                    arena_copy(reading->scratch, match.captures[1].text, match.captures[1].size));
    else
        PUSH(reading->scratch, reading->buckets, entry);
}

/* As in a rank's own file, a chain is a list. */
static void describe_optimizer(void *argument)
{
    Reading *reading = argument;
    Arena *arena = reading->saved->arena;
    Object *optimizer = object_get(reading->common, "optimizer");
    if (reading->buckets.count) {
        optimizer = buckets_describe(reading->saved, &reading->buckets);
    } else if (object_at(optimizer, 0)) {
        Object *chain = object_container(arena, OBJECT_LIST);
        for (int64_t i = 0; object_at(optimizer, i); i++)
            object_append(arena, chain, object_at(optimizer, i));
        optimizer = chain;
    }
    if (object_is_none(optimizer) || (!reading->buckets.count && !reading->state.count))
        refuse("%s has only part of an optimizer", reading->saved->checkpoint->folder->label);
    if (object_at(optimizer, 2))
        refuse("%s has a chain of more than two optimizers", reading->saved->checkpoint->folder->label);
    object_set(arena, reading->common, "optimizer", optimizer);
}

static void unpack_buckets(void *argument)
{
    Reading *reading = argument;
    if (reading->buckets.count)
        buckets_read(reading->saved, &reading->buckets);
}

static void keep_optimizer(Reading *reading, void (*step)(void *))
{
    Checkpoint *checkpoint = reading->saved->checkpoint;
    if (!checkpoint->optimizer || !checkpoint->folder->with_optimizer)
        return;
    const char *problem = reading->problem ? reading->problem : refusal_of(reading->scratch, step, reading);
    checkpoint->folder->cannot_keep_optimizer |= problem != NULL;
    optimizer_check(problem);
}

/* ---- The checkpoint ---- */

/* The torch format wants the state by the parameters' positions in the optimizer's groups, and those are not
 * saved. */
static const char *default_writer(const Model *model, const View *view)
{
    bool keeps_optimizer =
        !view->drop_optimizer && !object_is_none(object_get(model->evidence.root, "optimizer"));
    if (keeps_optimizer && view->format == VIEW_TORCH)
        refuse("%s has optimizer state, and torch_dist does not record the order in which a rank's own file "
               "would list it; leave out format=, or give optimizer=drop",
               model->label);
    return keeps_optimizer ? torch_dist_writer.name : "megatron";
}

/* It has that layout's name, so that the same families are considered. */
static const Reader torch_dist_reader = {
    .layout = "megatron", .default_writer = default_writer, .loads_at = LOADS_AT_ANY_SIZE};

static const Family *naming_family(const Checkpoint *checkpoint)
{
    Families candidates = checkpoint_candidates(checkpoint);
    FOR_EACH(family, candidates)
        if ((*family)->torch_dist.stacks.count)
            return *family;
    refuse("%s is in Megatron's torch_dist format, whose names the family given does not know; leave out "
           "family=, or have yours extend megatron or map-torch-dist",
           checkpoint->folder->label);
}

void distributed_read_megatron(Distributed *saved)
{
    saved->checkpoint->reader = &torch_dist_reader;
    Reading reading = {.saved = saved,
                       .scratch = saved->scratch,
                       .family = naming_family(saved->checkpoint),
                       .rng_states = object_container(saved->arena, OBJECT_DICT),
                       .other_states = object_container(saved->arena, OBJECT_DICT)};
    FOR_EACH(entry, saved->entries) {
        if (pattern_match("optimizer.*", entry->name, NULL) ||
            pattern_match("chained_{n}.*", entry->name, NULL))
            read_optimizer_entry(&reading, entry);
        else if (entry->dtype)
            read_tensor(&reading, entry, entry->name, NULL);
        else
            read_object(&reading, entry);
    }
    add_items(&reading);
    Object *shared = reading.common = make_root(&reading);
    if (!object_is_none(object_get(shared, "optimizer")))
        saved->checkpoint->optimizer = "torch_dist";
    keep_optimizer(&reading, describe_optimizer);
    /* Per-rank views of a folder with no `args` have never depended on that file. */
    const Folder *folder = saved->checkpoint->folder;
    if (folder->needs.description || (saved->checkpoint->optimizer && folder->with_optimizer))
        run_config_read(saved, reading.family, shared);
    Objects roots = make_roots(&reading, shared);
    object_set(saved->arena, saved->checkpoint->model.given, "is_torch_dist",
               object_bool(saved->arena, true));
    distributed_join(saved, roots.items, (int)roots.count);
    keep_optimizer(&reading, unpack_buckets);
    saved->checkpoint->model.view_names = &saved->checkpoint->model.family->torch_dist.view;
}
