/* distrib_optim.pt. For each model chunk it has flat buffers of master weights and moments, with no names:
 *
 *     {"buckets_coalesced": True, 0: {(param type, gradient type): {"param": ..., "numel_unpadded": n}}}
 *
 * A buffer holds the model chunk's parameters in reverse. A job pads each to a multiple of 64 elements unless
 * a bucket ends there, and where buckets end follows from its `args`. Older jobs pad none.
 */
#include <inttypes.h>

#include "reshard/layout/megatron/optimizer.h"

enum { KINDS = 3 };

static const char *const kinds[KINDS] = {"param", "exp_avg", "exp_avg_sq"};
static const char FILE_NAME[] = "distrib_optim.pt";

struct DistribOptim {
    ShardSet **sets;     /* like the checkpoint's */
    const Object *types; /* the key of every buffer */
    bool never_pads;     /* the source's job is an older one, which pads no parameter */
    Object *keys[KINDS]; /* of each kind of state */
};

/* Every expert rank has the same dense parameters, and the first saves their state. */
static bool is_saved(Chained chained, int expert_rank)
{
    return chained == CHAINED_EXPERTS || expert_rank == 0;
}

/* ---- Where each parameter lies ---- */

enum { UNKNOWN_BUCKETS = -1, NO_PADDING = 1 /* as if each parameter ended a bucket */ };

typedef struct {
    int64_t *starts; /* by the param's place in the model chunk */
    int64_t elements;
    const Param *padded; /* the first param that is padded unless a bucket ends there; or NULL */
} BufferLayout;

/* How a job divides a model chunk's buffers into buckets. It does so by size only in the first. */
typedef struct {
    int64_t size;       /* at which a bucket ends; 0 for none; or UNKNOWN_BUCKETS */
    const char *shared; /* an embedding with a copy on another stage, which so has a bucket of its own */
} Bucketing;

static Bucketing bucketing_of(const Family *family, Facts *facts, const char *fact, int pp,
                              bool is_first_model_chunk)
{
    Bucketing bucketing = {.size = UNKNOWN_BUCKETS};
    if (object_integer(facts_get(facts, fact), &bucketing.size) || facts_get(facts, "$bucket_size"))
        bucketing.size = is_first_model_chunk ? bucketing.size : 0;
    bool has_copy = value_is_true(facts_get(facts, "head_is_tied")) ||
                    value_is_true(facts_get(facts, "$last_stage_embeds"));
    bucketing.shared = pp > 1 && has_copy ? family->tied_to : NULL;
    return bucketing;
}

/* `sizes` has the elements of each param's piece. */
static BufferLayout lay_out(Arena *arena, const Params *params, const int64_t *sizes, Bucketing bucketing)
{
    BufferLayout layout = {.starts = NEW_ARRAY(arena, int64_t, params->count)};
    int64_t bucket = 0;
    for (size_t i = params->count; i-- > 0;) {
        bool is_shared = bucketing.shared && !strcmp(params->items[i]->name, bucketing.shared);
        layout.starts[i] = bucket + megatron_align(layout.elements - bucket);
        layout.elements = layout.starts[i] + sizes[i];
        if (is_shared || (bucketing.size > 0 && layout.elements - bucket >= bucketing.size))
            bucket = layout.elements;
        if (i && !layout.padded && megatron_align(sizes[i]) != sizes[i])
            layout.padded = params->items[i];
    }
    return layout;
}

/* ---- Reading ---- */

DistribOptim *megatron_distributed_open(Checkpoint *checkpoint)
{
    Folder *folder = checkpoint->folder;
    Arena *arena = folder->arena;
    DistribOptim *distributed = NEW(arena, DistribOptim);
    distributed->sets = NEW_ARRAY(arena, ShardSet *, checkpoint->model.templates.sets.count);
    for (size_t i = 0; i < checkpoint->model.templates.sets.count; i++) {
        const ShardSet *set = checkpoint->model.templates.sets.items[i];
        Strings paths = {0};
        for (int rank = 0; rank < set->ranks; rank++) {
            PUSH(arena, paths, path_join(arena, path_parent(arena, set->shards[rank].file), FILE_NAME));
            /* This makes the scan stale once a missing file appears. */
            folder_neighbour(folder, paths.items[rank]);
        }
        distributed->sets[i] = folder_open_shards(folder, paths.items, set->ranks);
    }
    return distributed;
}

typedef struct {
    Arena *arena;
    Checkpoint *checkpoint;
    DistribOptim *distributed;
    const ShardSet *set;
    Chained chained;
} Joiner;

static const Object *buffers_of(const Joiner *joiner, int rank)
{
    const Object *root = joiner->set->shards[rank].graph.root;
    const Object *buffers = joiner->checkpoint->model.sizes.ep > 1 ? object_at(root, joiner->chained) : root;
    if (!value_is_true(object_get(buffers, "buckets_coalesced")))
        refuse("%s is not in the one form whose order is known, with buckets_coalesced",
               joiner->set->names[rank]);
    return buffers;
}

static const Recipe *buffer_bytes(const Joiner *joiner, int rank, int index, int kind, int64_t elements)
{
    const Object *by_types = object_at(buffers_of(joiner, rank), index);
    const Member *buffer =
        object_is_mapping(by_types) && by_types->members.count == 1 ? by_types->members.items : NULL;
    const Tensor *flat = buffer ? object_as_tensor(object_get(buffer->value, kinds[kind])) : NULL;
    if (flat && !joiner->distributed->types)
        joiner->distributed->types = buffer->key;
    if (!flat || flat->dtype != FLOAT32 || flat->flags || !object_is_mapping(buffer->value) ||
        buffer->value->members.count != KINDS + 1 || !object_equal(buffer->key, joiner->distributed->types))
        refuse("%s does not hold one buffer of Adam's state for each model chunk, so its order is not known",
               joiner->set->names[rank]);
    if (flat->shape->axes != 1 || flat->shape->size[0] != elements)
        refuse("%s names no tensor, and has a buffer of %" PRId64
               " elements where its `args` call for %" PRId64
               ", so some parameters are frozen or padded otherwise, and their places are not certain",
               joiner->set->names[rank], shape_elements(flat->shape), elements);
    return logical_bytes(joiner->arena, logical_stored(joiner->arena, flat));
}

static bool has_length(const Joiner *joiner, int index, int64_t elements)
{
    const Object *by_types = object_at(buffers_of(joiner, 0), index);
    const Tensor *flat = object_is_mapping(by_types) && by_types->members.count
                             ? object_as_tensor(object_get(by_types->members.items[0].value, kinds[0]))
                             : NULL;
    return flat && shape_elements(flat->shape) == elements;
}

static BufferLayout find_layout(const Joiner *joiner, int index, const Params *params,
                                bool is_first_model_chunk)
{
    Model *model = &joiner->checkpoint->model;
    int64_t *sizes = NEW_ARRAY(joiner->arena, int64_t, params->count);
    FOR_EACH(param, *params) {
        const Logical *const *pieces = (*param)->value.pieces;
        for (int rank = 1; rank < joiner->set->ranks; rank++)
            if (!shape_equal(&pieces[rank]->shape, &pieces[0]->shape))
                refuse("%s has another shape in %s than on the first rank, so its place in %s is not certain",
                       (*param)->name, (*param)->files[rank], FILE_NAME);
        sizes[param - params->items] = shape_elements(&pieces[0]->shape);
    }
    Bucketing bucketing = bucketing_of(model->family, &joiner->checkpoint->facts, "$bucket_size",
                                       model->sizes.pp, is_first_model_chunk);
    BufferLayout layout = lay_out(joiner->arena, params, sizes, bucketing);
    BufferLayout unpadded = lay_out(joiner->arena, params, sizes, (Bucketing){.size = NO_PADDING});
    if (params->count && has_length(joiner, index, unpadded.elements)) {
        joiner->distributed->never_pads |=
            bucketing.size != UNKNOWN_BUCKETS && layout.elements != unpadded.elements;
        return unpadded;
    }
    if (layout.padded && bucketing.size == UNKNOWN_BUCKETS)
        refuse("%s names no tensor, and no file records where its buckets end, so the padding after %s is "
               "not certain",
               joiner->set->names[0], layout.padded->name);
    model->state_is_inferred |= layout.padded != NULL;
    return layout;
}

static void join_buffer(const Joiner *joiner, int index, int kind, const Params *params,
                        const BufferLayout *layout)
{
    Arena *arena = joiner->arena;
    int ranks = joiner->set->ranks;
    const Recipe **flats = NEW_ARRAY(arena, const Recipe *, (size_t)ranks);
    for (int rank = 0; rank < ranks; rank++)
        flats[rank] = buffer_bytes(joiner, rank, index, kind, layout->elements);

    FOR_EACH(entry, *params) {
        const Param *param = *entry;
        const Shape *shape = &param->value.pieces[0]->shape;
        int64_t start = layout->starts[entry - params->items];
        State state = {.key = joiner->distributed->keys[kind]};
        if (param_state(param, state.key))
            continue;
        const Logical **pieces = NEW_ARRAY(arena, const Logical *, (size_t)ranks);
        for (int rank = 0; rank < ranks; rank++)
            pieces[rank] = logical_flat(arena,
                                        recipe_slice(arena, flats[rank], (uint64_t)start * FLOAT32->size,
                                                     (uint64_t)shape_elements(shape) * FLOAT32->size),
                                        FLOAT32, shape);
        const char *label =
            arena_printf(arena, "%s of %s of %s", kinds[kind], param->name, joiner->set->names[0]);
        state.value = (Sharded){cut_join(arena, state_cut(&state, param->cut), pieces, ranks,
                                         joiner->checkpoint->model.options->replicas, label),
                                pieces};
        param_add_state(arena, param, state);
    }
}

static void join_chained(const Joiner *joiner, int stage, const Params *model_chunks)
{
    const Model *model = &joiner->checkpoint->model;
    int index = 0;
    for (int virtual_stage = 0; virtual_stage < model->sizes.vpp; virtual_stage++) {
        Params params = megatron_trained(joiner->arena, model->family, &model->sizes,
                                         &model_chunks[virtual_stage], joiner->chained);
        BufferLayout layout = find_layout(joiner, index, &params, !stage && !virtual_stage);
        for (int kind = 0; params.count && kind < KINDS; kind++)
            join_buffer(joiner, index, kind, &params, &layout);
        index += params.count > 0;
    }
    if (index && object_at(buffers_of(joiner, 0), index))
        refuse("%s has more buffers than its rank has model chunks, so its order is not known",
               joiner->set->names[0]);
}

void megatron_distributed_join(Checkpoint *checkpoint, DistribOptim *distributed)
{
    Arena *arena = checkpoint->folder->arena;
    const Grid *sizes = &checkpoint->model.sizes;
    for (int kind = 1; kind < KINDS; kind++)
        distributed->keys[kind] = object_string(arena, kinds[kind]);
    for (int set = 0; set < sizes->pp * sizes->ep; set++) {
        for (int chained = 0; chained < megatron_chain_length(sizes); chained++) {
            Joiner joiner = {arena, checkpoint, distributed, distributed->sets[set], (Chained)chained};
            if (is_saved(joiner.chained, set % sizes->ep))
                join_chained(&joiner, set / sizes->ep, megatron_state(&checkpoint->model)->model_chunks[set]);
        }
    }
}

/* ---- Writing ---- */

typedef struct {
    Params params;
    BufferLayout layout;
} BufferPlan;

typedef struct {
    const DistribOptim *distributed;
    VECTOR(BufferPlan) buffers[CHAINED_EXPERTS + 1];
} Contents;

static const Recipe *compose_kind(Arena *arena, const VirtualFile *file, const BufferPlan *planned,
                                  const Object *key)
{
    VECTOR(const Recipe *) parts = {0};
    uint64_t filled = 0;
    for (size_t i = planned->params.count; i-- > 0;) {
        const Param *param = planned->params.items[i];
        uint64_t start = (uint64_t)planned->layout.starts[i] * FLOAT32->size;
        const Recipe *piece = logical_bytes(
            arena, plan_state_piece(arena, file->plan, param, param_state(param, key), file->place.mp));
        if (start > filled)
            PUSH(arena, parts, recipe_zeros(arena, start - filled));
        PUSH(arena, parts, piece);
        filled = start + recipe_size(piece);
    }
    return recipe_concat(arena, parts.items, parts.count);
}

static Object *compose_buffer(Arena *arena, const VirtualFile *file, const BufferPlan *planned)
{
    const DistribOptim *distributed = ((const Contents *)file->subject)->distributed;
    Object *buffer = object_container(arena, OBJECT_DICT);
    Shape shape = {1, {planned->layout.elements}};
    for (int kind = 0; kind < KINDS; kind++) {
        const Recipe *flat = compose_kind(arena, file, planned, distributed->keys[kind]);
        object_set(arena, buffer, kinds[kind],
                   object_tensor(arena, object_storage(arena, FLOAT32, flat), &shape));
    }
    object_set(arena, buffer, "numel_unpadded", object_int(arena, shape.size[0]));
    Object *by_types = object_container(arena, OBJECT_DICT);
    object_put(arena, by_types, object_clone(arena, distributed->types, NULL), buffer);
    return by_types;
}

static Object *compose_chained(Arena *arena, const VirtualFile *file, Chained chained)
{
    const Contents *contents = file->subject;
    if (!is_saved(chained, file->place.ep))
        return object_none(arena);
    Object *buffers = object_container(arena, OBJECT_DICT);
    object_set(arena, buffers, "buckets_coalesced", object_bool(arena, true));
    for (size_t i = 0; i < contents->buffers[chained].count; i++)
        object_put(arena, buffers, object_int(arena, (int64_t)i),
                   compose_buffer(arena, file, &contents->buffers[chained].items[i]));
    return buffers;
}

static const Recipe *build_state(Arena *arena, const VirtualFile *file)
{
    const Contents *contents = file->subject;
    Graph graph = contents->distributed->sets[0]->shards[0].graph;
    graph.root = compose_chained(arena, file, CHAINED_DENSE);
    if (file->plan->sizes.ep > 1) {
        Object *both = object_container(arena, OBJECT_LIST);
        object_append(arena, both, graph.root);
        object_append(arena, both, compose_chained(arena, file, CHAINED_EXPERTS));
        graph.root = both;
    }
    return torch_write(arena, graph, !file->plan->options->no_crc);
}

static const Recipe *build_copy(Arena *arena, const VirtualFile *file)
{
    return recipe_source(arena, ((const ShardSet *)file->subject)->shards[file->place.mp].source);
}

static BufferPlan plan_buffer(Plan *plan, const DistribOptim *distributed, Params params,
                              bool is_first_model_chunk)
{
    Arena *arena = plan->arena;
    int64_t *sizes = NEW_ARRAY(arena, int64_t, params.count);
    for (size_t i = 0; i < params.count; i++) {
        Shape shape = plan_piece_shape(plan, params.items[i], 0);
        sizes[i] = shape_elements(&shape);
    }
    Bucketing bucketing = bucketing_of(plan->model->family, &plan->facts, "$lasting_bucket_size",
                                       plan->sizes.pp, is_first_model_chunk);
    if (distributed->never_pads)
        bucketing.size = NO_PADDING;
    BufferLayout layout = lay_out(arena, &params, sizes, bucketing);
    if (layout.padded && bucketing.size == UNKNOWN_BUCKETS)
        plan_refuse_size("%s: at mp=%d a job would pad %s in %s, by an amount that no file records; give "
                         "format=torch_dist, which needs no padding, or optimizer=drop",
                         plan->model->label, plan->sizes.mp, layout.padded->name, FILE_NAME);
    return (BufferPlan){params, layout};
}

static const Contents *plan_contents(Plan *plan, const DistribOptim *distributed, int stage,
                                     const Params *model_chunks)
{
    Contents *contents = NEW(plan->arena, Contents);
    contents->distributed = distributed;
    for (int chained = 0; chained < megatron_chain_length(&plan->sizes); chained++) {
        for (int virtual_stage = 0; virtual_stage < plan->sizes.vpp; virtual_stage++) {
            Params params = megatron_trained(plan->arena, plan->model->family, &plan->sizes,
                                             &model_chunks[virtual_stage], (Chained)chained);
            if (params.count)
                PUSH(plan->arena, contents->buffers[chained],
                     plan_buffer(plan, distributed, params, !stage && !virtual_stage));
        }
    }
    return contents;
}

void megatron_distributed_add_files(Plan *plan, const DistribOptim *distributed, Grid place,
                                    const Params *model_chunks)
{
    const void *subject = model_chunks
                              ? (const void *)plan_contents(plan, distributed, place.pp, model_chunks)
                              : distributed->sets[place.pp * plan->sizes.ep + place.ep];
    place.dp = place.ep; /* the first rank with these experts loads the file, and scatters it */
    megatron_add_to_ranks(plan, (VirtualFile){.path = FILE_NAME,
                                              .build = model_chunks ? build_state : build_copy,
                                              .subject = subject,
                                              .place = place,
                                              .loaded_by = LOADED_BY_PLACE});
}
