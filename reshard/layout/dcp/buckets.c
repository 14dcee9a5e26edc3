/* The distributed optimizer's dp_reshardable state: flat buckets, under the number of the ranks that saved
 * them.
 *
 *     [chained_I.]optimizer.distributed.dp_group_idx_G.gbuf_idx_B.dtype_TYPE.bucket_idx_N.exp_avg
 *
 * I is 1 for the experts' optimizer, if they have their own. G counts tensor-parallel ranks, then expert
 * ranks, then stages; B counts a stage's model chunks. A buffer's buckets hold the rank's pieces in reverse
 * order, and none spans two buckets. Their lengths thus show which layers a model chunk has, however the job
 * divided them.
 */
#include "reshard/layout/dcp/distributed.h"
#include "reshard/layout/dcp/order.h"
#include "reshard/layout/megatron/optimizer.h"
#include "reshard/tensor/flat.h"

static const char MASTER[] = "param";

typedef struct {
    int chained, group, buffer, bucket;
} BucketKey;

typedef struct {
    Distributed *saved;
    Model *model;
    Map buckets; /* by BucketKey: a Map of Logicals, by kind */
    Strings kinds;
    Objects keys; /* of each kind as a State */
    Grid sizes;   /* of the job */
    int expert_mp;
    bool experts_apart; /* whether the experts have an optimizer of their own */
    OrderedParams params;
} Unpacker;

/* Returns the name after any "chained_I.", and stores I. */
static const char *strip_chained(const char *name, int *chained)
{
    Match match;
    bool has_prefix = pattern_match("chained_{chained}.*", name, &match);
    *chained = has_prefix ? (int)match_number(&match, "chained") : 0;
    if (*chained > CHAINED_EXPERTS)
        refuse("%s is of a chain of more than two optimizers", name);
    return has_prefix ? match.captures[1].text : name;
}

Object *buckets_describe(Distributed *saved, const BucketEntries *entries)
{
    Object *chain = object_container(saved->arena, OBJECT_LIST);
    FOR_EACH(entry, *entries) {
        int chained;
        Match match;
        if (!pattern_match("optimizer.distributed.dp_group_idx_0.*/shard_0_1",
                           strip_chained((*entry)->name, &chained), &match))
            continue;
        const char *key = pattern_fill(saved->scratch, "*", &match);
        if (!strcmp(key, "param_state"))
            refuse("%s has optimizer state of the type dp_zero_gather_scatter",
                   saved->checkpoint->folder->label);
        while (!object_at(chain, chained))
            object_append(saved->arena, chain, object_container(saved->arena, OBJECT_DICT));
        if (!pattern_match("per_bucket_*", key, NULL))
            object_set(saved->arena, object_at(chain, chained), key, torch_dist_object(saved, *entry));
    }
    if (!chain->items.count)
        refuse("%s has optimizer state of a form that ckptfs does not know",
               saved->checkpoint->folder->label);
    return chain->items.count > 1 ? chain : chain->items.items[0];
}

/* ---- The buckets ---- */

static void add_bucket(Unpacker *unpacker, const DcpEntry *entry)
{
    Arena *scratch = unpacker->saved->scratch;
    int chained;
    Match match;
    if (!pattern_match(
            "optimizer.distributed.dp_group_idx_{group}.gbuf_idx_{buffer}.dtype_*.bucket_idx_{bucket}.*",
            strip_chained(entry->name, &chained), &match) ||
        entry->shape.axes != 1)
        refuse("%s in %s is optimizer state of a form that ckptfs does not know", entry->name,
               *unpacker->saved->name);
    const char *kind = match.captures[match.count - 1].text;
    if (!entry->dtype->floating)
        refuse("%s in %s holds no floats, as under --use-precision-aware-optimizer", entry->name,
               *unpacker->saved->name);
    if (!strings_contain(&unpacker->kinds, kind)) {
        PUSH(scratch, unpacker->kinds, kind);
        PUSH(scratch, unpacker->keys,
             strcmp(kind, MASTER) ? object_string(unpacker->saved->arena, kind) : NULL);
    }
    BucketKey key = {chained, (int)match_number(&match, "group"), (int)match_number(&match, "buffer"),
                     (int)match_number(&match, "bucket")};
    void **by_kind = map_place(scratch, &unpacker->buckets, &key, sizeof key);
    *by_kind = *by_kind ? *by_kind : NEW(scratch, Map);
    map_set(scratch, *by_kind, kind, (void *)distributed_tensor(unpacker->saved, entry));
    unpacker->experts_apart |= chained == CHAINED_EXPERTS;
}

/* NULL if there is none. */
static const Logical *bucket_at(const Unpacker *unpacker, BucketKey key, const char *kind)
{
    const Map *by_kind = map_find(&unpacker->buckets, &key, sizeof key);
    return by_kind ? map_get(by_kind, kind) : NULL;
}

static int64_t bucket_length(const Unpacker *unpacker, BucketKey key)
{
    const Logical *bucket = bucket_at(unpacker, key, MASTER);
    return bucket ? bucket->shape.size[0] : 0;
}

/* ---- One buffer ---- */

typedef struct {
    int bucket;
    int64_t start;
} Slot;

/* Finds the slot of each param's piece, and returns whether they fill the buffer exactly. A bucket that is
 * followed by a shared embedding ends in padding. */
static bool fill_slots(const Unpacker *unpacker, const Params *params, BucketKey key, int ranks, Slot *slots)
{
    int64_t end = 0;
    for (size_t i = params->count; i-- > 0;) {
        const Param *param = params->items[i];
        if (!cut_divides(param->cut, &param->value.whole->shape, ranks))
            return false;
        int64_t start = megatron_align(end);
        if (end && (end == bucket_length(unpacker, key) || start == bucket_length(unpacker, key))) {
            key.bucket++;
            start = 0;
        }
        Shape shape = cut_piece_shape(param->cut, &param->value.whole->shape, 0, ranks);
        slots[i] = (Slot){key.bucket, start};
        end = start + shape_elements(&shape);
    }
    bool is_full = end == bucket_length(unpacker, key);
    key.bucket++;
    return is_full && !bucket_length(unpacker, key);
}

static _Noreturn void refuse_misfit(const Unpacker *unpacker)
{
    refuse("%s: the optimizer's buckets do not have the lengths that its parameters call for at %s, so some "
           "are frozen or of another type, and their places are not certain",
           unpacker->model->label, grid_text(unpacker->saved->scratch, &unpacker->sizes));
}

/* Of a tensor that is not cut, torch_dist has the first rank's weights, so this takes that rank's state. */
static void take_state(const Unpacker *unpacker, const Param *param, BucketKey key, int ranks, Slot slot)
{
    Arena *arena = unpacker->saved->arena;
    Shape shape = cut_piece_shape(param->cut, &param->value.whole->shape, 0, ranks);
    ranks = param->cut->axis == NOT_CUT ? 1 : ranks;
    for (size_t kind = 0; kind < unpacker->kinds.count; kind++) {
        const Logical **pieces = NEW_ARRAY(arena, const Logical *, (size_t)ranks);
        for (int rank = 0; rank < ranks; rank++) {
            BucketKey own = {key.chained, key.group + rank, key.buffer, slot.bucket};
            const Logical *bucket = bucket_at(unpacker, own, unpacker->kinds.items[kind]);
            if (!bucket ||
                bucket->shape.size[0] !=
                    bucket_length(unpacker, (BucketKey){key.chained, key.group, key.buffer, slot.bucket}))
                refuse_misfit(unpacker);
            pieces[rank] = flat_view(arena, bucket, slot.start, &shape);
        }
        const Logical *whole = cut_join(arena, param->cut, pieces, ranks, REPLICAS_FIRST, param->name);
        param_add_state(arena, param, (State){.key = unpacker->keys.items[kind], on_one_rank(arena, whole)});
    }
}

/* `key` is the first tensor-parallel rank's. Takes nothing unless the params fit. */
static bool take_buffer(const Unpacker *unpacker, Arena *scratch, const Params *params, BucketKey key,
                        int ranks)
{
    Slot *slots = NEW_ARRAY(scratch, Slot, params->count);
    if (!fill_slots(unpacker, params, key, ranks, slots))
        return false;
    for (size_t i = 0; i < params->count; i++)
        take_state(unpacker, params->items[i], key, ranks, slots[i]);
    return true;
}

/* ---- All model chunks ---- */

typedef struct {
    int first, end; /* of its layers */
    bool is_first, is_last;
} LayerSpan;

/* The span's params that one optimizer trains on one expert rank. */
static Params params_of(const Unpacker *unpacker, Arena *arena, LayerSpan span, Chained chained,
                        int expert_rank)
{
    Facts *facts = &unpacker->saved->checkpoint->facts;
    int64_t experts = facts_count(facts, "saved_experts");
    Param *embedding = model_tied_embedding(unpacker->model);
    bool has_copies = embedding && span.is_last && !span.is_first && chained == CHAINED_DENSE;
    Params params = {0};
    if (has_copies && value_is_true(facts_get(facts, "$last_stage_embeds")))
        PUSH(arena, params, embedding);
    FOR_EACH(entry, unpacker->params) {
        bool is_here = entry->layer == BEFORE_LAYERS  ? span.is_first
                       : entry->layer == AFTER_LAYERS ? span.is_last
                                                      : entry->layer >= span.first && entry->layer < span.end;
        bool is_apart = unpacker->experts_apart && entry->expert >= 0;
        if (is_here && is_apart == (chained == CHAINED_EXPERTS) &&
            (!is_apart || (experts && (int64_t)entry->expert * unpacker->sizes.ep / experts == expert_rank)))
            PUSH(arena, params, entry->param);
    }
    if (has_copies && value_is_true(facts_get(facts, "head_is_tied")))
        PUSH(arena, params, embedding);
    return params;
}

/* Tries ever more layers until they fill the model chunk's dense buffer. Returns the end of those layers. */
static int take_dense(const Unpacker *unpacker, Arena *scratch, LayerSpan span, int model_chunk, int layers)
{
    BucketKey key = {CHAINED_DENSE, model_chunk % unpacker->sizes.pp * unpacker->sizes.mp,
                     model_chunk / unpacker->sizes.pp, 0};
    for (span.end = span.is_last ? layers : span.first; span.end <= layers; span.end++) {
        Params params = params_of(unpacker, scratch, span, CHAINED_DENSE, 0);
        if (take_buffer(unpacker, scratch, &params, key, unpacker->sizes.mp))
            return span.end;
    }
    refuse_misfit(unpacker);
}

/* Returns whether the model chunk has experts with an optimizer of their own. */
static bool take_experts(const Unpacker *unpacker, Arena *scratch, LayerSpan span, int stage, int buffer)
{
    for (int rank = 0; rank < unpacker->sizes.ep; rank++) {
        Params params = params_of(unpacker, scratch, span, CHAINED_EXPERTS, rank);
        BucketKey key = {CHAINED_EXPERTS, (stage * unpacker->sizes.ep + rank) * unpacker->expert_mp, buffer,
                         0};
        if (!params.count)
            return false;
        if (!take_buffer(unpacker, scratch, &params, key, unpacker->expert_mp))
            refuse_misfit(unpacker);
    }
    return true;
}

static int saved_size(const Model *model, const char *key, int otherwise)
{
    int64_t size = otherwise;
    object_integer(object_get(object_get(model->evidence.root, "args"), key), &size);
    if (size < 1 || size > MAX_RANKS || (size > MAX_STAGES && strstr(key, "pipeline")))
        refuse("%s does not record the %s at which its optimizer's buckets were saved", model->label, key);
    return (int)size;
}

static void find_sizes(Unpacker *unpacker)
{
    const Model *model = unpacker->model;
    Grid *sizes = &unpacker->sizes;
    *sizes = (Grid){saved_size(model, "tensor_model_parallel_size", 0),
                    saved_size(model, "pipeline_model_parallel_size", 0), 1,
                    saved_size(model, "expert_model_parallel_size", 1), 1};
    unpacker->expert_mp = saved_size(model, "expert_tensor_parallel_size", sizes->mp);
    if ((int64_t)sizes->pp * sizes->ep * unpacker->expert_mp > INT32_MAX)
        refuse_misfit(unpacker);
    while (bucket_length(unpacker, (BucketKey){.buffer = sizes->vpp}))
        sizes->vpp++;
}

void buckets_read(Distributed *saved, const BucketEntries *entries)
{
    Model *model = &saved->checkpoint->model;
    model_require_cuts(saved->scratch, model);
    Unpacker unpacker = {saved, model, .params = params_in_order(saved->scratch, saved->checkpoint)};
    FOR_EACH(entry, *entries)
        if ((*entry)->dtype)
            add_bucket(&unpacker, *entry);
    find_sizes(&unpacker);

    int layers = model_count_numbered(model, &model->family->layers, "layer");
    int pp = unpacker.sizes.pp;
    int model_chunks = pp * unpacker.sizes.vpp;
    int *expert_buffers = NEW_ARRAY(saved->scratch, int, (size_t)pp);
    Arena *scratch = arena_child(saved->scratch);
    for (int model_chunk = 0, first = 0; model_chunk < model_chunks; model_chunk++) {
        LayerSpan span = {first, .is_first = !model_chunk, .is_last = model_chunk == model_chunks - 1};
        first = span.end = take_dense(&unpacker, scratch, span, model_chunk, layers);
        expert_buffers[model_chunk % pp] +=
            take_experts(&unpacker, scratch, span, model_chunk % pp, expert_buffers[model_chunk % pp]);
        arena_clear(scratch);
    }
    FOR_EACH(entry, unpacker.params)
        if (!entry->param->state.count)
            refuse_misfit(&unpacker);
    model->state_is_inferred = true;
}
