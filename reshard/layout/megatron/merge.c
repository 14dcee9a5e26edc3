/* Joins the model chunks of all stages and expert ranks into the model of a job with one of each. */
#include <inttypes.h>
#include <sys/param.h>

#include "reshard/layout/megatron/megatron.h"
#include "reshard/model/copies.h"
#include "reshard/model/join.h"

typedef struct {
    Arena *arena;
    Arena *scratch;
    const char *head; /* the name of the last stage's copy of a tied embedding */
    Checkpoint *checkpoint;
    Model *locals;     /* under the files' own names, by model chunk and then by expert rank */
    int local_experts; /* on one expert rank */
    Map holders;       /* the local params that are copies of one of the model's, by its address */
    Map merged;        /* the model's param, by the address of a local one */
} Merger;

static Model *local_model(const Merger *merger, int model_chunk, int expert_rank)
{
    return &merger->locals[model_chunk * merger->checkpoint->model.sizes.ep + expert_rank];
}

/* The family says how to rename, so it is first detected from the names as they are. */
static void read_locals(Merger *merger)
{
    Arena *arena = merger->arena;
    Checkpoint *checkpoint = merger->checkpoint;
    const Grid *sizes = &checkpoint->model.sizes;
    merger->locals =
        NEW_ARRAY(merger->scratch, Model, checkpoint->model.templates.sets.count * (size_t)sizes->vpp);
    Model *local = merger->locals;
    for (int virtual_stage = 0; virtual_stage < sizes->vpp; virtual_stage++) {
        FOR_EACH(set, checkpoint->model.templates.sets) {
            *local = model_of_weights(arena, merger->scratch, *set,
                                      megatron_weights_key(arena, virtual_stage, sizes->vpp));
            FOR_EACH(param, local->params)
                PUSH(merger->scratch, checkpoint->model.params, *param);
            local++;
        }
    }
    checkpoint_identify(checkpoint);
    model_clear(&checkpoint->model);
}

/* ---- Counting ---- */

static void check_count(Checkpoint *checkpoint, const char *fact, int found)
{
    int64_t saved =
        facts_count(&checkpoint->facts, arena_printf(checkpoint->folder->arena, "saved_%s", fact));
    if (saved && found && saved != found)
        refuse("%s was saved with %" PRId64 " %s, but its shards hold %d; restore the right files",
               checkpoint->folder->label, saved, fact, found);
}

/* The files show how a job split its layers, whichever of its many options decided that. */
static Stages count_layers_and_experts(Merger *merger)
{
    Checkpoint *checkpoint = merger->checkpoint;
    const Family *family = checkpoint->model.family;
    const Grid *sizes = &checkpoint->model.sizes;
    int *bounds = NEW_ARRAY(merger->arena, int, (size_t)(sizes->pp * sizes->vpp) + 1);
    Stages stages = {sizes->pp, sizes->vpp, bounds};

    for (int model_chunk = 0; model_chunk < stages_model_chunks(&stages); model_chunk++) {
        const Model *local = local_model(merger, model_chunk, 0);
        int experts = model_count_numbered(local, &family->experts, "expert");
        bounds[model_chunk + 1] = bounds[model_chunk] + model_count_numbered(local, &family->layers, "layer");
        merger->local_experts = MAX(merger->local_experts, experts);
    }
    check_count(checkpoint, "layers", stages_layers(&stages));
    check_count(checkpoint, "experts", merger->local_experts * sizes->ep);
    return stages;
}

/* ---- Merging ---- */

static void add_holder(Merger *merger, Param *param, const Param *local)
{
    Holders *holders = map_get_at(&merger->holders, param);
    if (!holders)
        map_set_at(merger->scratch, &merger->holders, param, holders = NEW(merger->scratch, Holders));
    PUSH(merger->scratch, *holders, local);
    map_set_at(merger->scratch, &merger->merged, local, param);
}

/* The embedding, if this is the last stage's copy of it. */
static Param *embedding_of_head(Checkpoint *checkpoint, const char *name, const char *head)
{
    if (checkpoint->model.sizes.pp == 1 || strcmp(name, head) != 0 ||
        !value_is_true(facts_get(&checkpoint->facts, "head_is_tied")))
        return NULL;
    return model_tied_embedding(&checkpoint->model);
}

static void merge_param(Merger *merger, const Param *local, int first_layer, int expert_rank)
{
    Arena *arena = merger->arena;
    Checkpoint *checkpoint = merger->checkpoint;
    const Family *family = checkpoint->model.family;
    /* Such as the `encoder` of a stage with no layers. */
    if (checkpoint->model.sizes.pp > 1 && object_is_mapping(local->stored[0]))
        return;
    Param named = param_renumber(arena, family, local, first_layer, expert_rank * merger->local_experts);
    Param *param = embedding_of_head(checkpoint, named.name, merger->head);
    if (!param && checkpoint->model.sizes.pp > 1)
        param_check_staged(family, &named);
    param = param ? param : map_get(&checkpoint->model.by_name, named.name);
    if (!param) {
        param = model_add(arena, &checkpoint->model, named.name, local->files, local->ranks);
        param->key = named.key;
        param->nest = named.nest;
        param->stored = local->stored;
        param->value.pieces = local->value.pieces;
        Param *owner = local->tied ? map_get_at(&merger->merged, local->tied) : NULL;
        if (owner)
            param_tie(arena, param, owner);
    }
    add_holder(merger, param, local);
}

/* With no rule, a tensor that differs between expert ranks may be their own, which replicas= must not
 * overwrite. */
static void check_known_replica(Checkpoint *checkpoint, const Param *param)
{
    const Model *model = &checkpoint->model;
    if (model->sizes.ep > 1 && param->value.pieces && model->options->replicas != REPLICAS_CHECK &&
        !model->options->replicate_unknown && !param_rule(param, model->family, &checkpoint->facts))
        refuse("%s: no rule covers %s, so replicas= might overwrite what is each expert rank's own; describe "
               "it in rules=FILE",
               param->files[0], param->name);
}

static const Param *counterpart(const Merger *merger, int model_chunk, int expert_rank, const Param *first)
{
    const Checkpoint *checkpoint = merger->checkpoint;
    const Model *local = local_model(merger, model_chunk, expert_rank);
    const Param *param = map_get(&local->by_name, first->name);
    if (param && local->params.count == local_model(merger, model_chunk, 0)->params.count)
        return param;
    const ShardSet *set =
        checkpoint->model.templates.sets
            .items[model_chunk % checkpoint->model.sizes.pp * checkpoint->model.sizes.ep + expert_rank];
    refuse("%s and %s hold different tensors; these shards do not belong together, so restore the right file",
           first->files[0], set->names[0]);
}

/* The order is that of one expert rank, with each run of experts followed by the same run of the others. */
static void merge_model_chunk(Merger *merger, int model_chunk, int first_layer)
{
    const Checkpoint *checkpoint = merger->checkpoint;
    const Family *family = checkpoint->model.family;
    const Params *params = &local_model(merger, model_chunk, 0)->params;
    for (size_t start = 0, end; start < params->count; start = end) {
        for (end = start; end < params->count && name_is_of_expert(family, params->items[end]->name);)
            end++;
        end = MAX(end, start + 1);
        for (int expert_rank = 0; expert_rank < checkpoint->model.sizes.ep; expert_rank++)
            for (size_t i = start; i < end; i++)
                merge_param(merger, counterpart(merger, model_chunk, expert_rank, params->items[i]),
                            first_layer, expert_rank);
    }
}

/* ---- Listing ---- */

/* Optimizers go by the order in which a job makes its parameters, but BERT saves its tied head last. */
static void move_head_up(const Merger *merger, Params *model_chunk)
{
    const Family *family = merger->checkpoint->model.family;
    Param *last = model_chunk->count ? model_chunk->items[model_chunk->count - 1] : NULL;
    if (!last || !family->tied_to || strcmp(last->name, family->tied_to) != 0)
        return;
    size_t place = model_chunk->count - 1;
    for (; place && param_follows_head(model_chunk->items[place - 1], merger->head, last); place--)
        model_chunk->items[place] = model_chunk->items[place - 1];
    model_chunk->items[place] = last;
}

/* Lists the model's params that each model chunk of a set holds. The set's own list gets them all. */
static Params *list_model_chunks(const Merger *merger, size_t index)
{
    Arena *arena = merger->arena;
    const Model *model = &merger->checkpoint->model;
    ShardSet *set = model->templates.sets.items[index];
    Params *model_chunks = NEW_ARRAY(arena, Params, (size_t)model->sizes.vpp);
    set->params = (Params){0};

    for (size_t i = 0; i < (size_t)model->sizes.vpp; i++) {
        const Params *locals = &merger->locals[i * model->templates.sets.count + index].params;
        RESERVE(arena, model_chunks[i], locals->count);
        RESERVE(arena, set->params, locals->count);
        FOR_EACH(local, *locals) {
            Param *param = map_get_at(&merger->merged, *local);
            if (!param)
                continue;
            PUSH(arena, model_chunks[i], param);
            PUSH(arena, set->params, param);
        }
        move_head_up(merger, &model_chunks[i]);
    }
    return model_chunks;
}

void megatron_merge(Checkpoint *checkpoint)
{
    Arena *arena = checkpoint->folder->arena;
    Merger merger = {.arena = arena, .scratch = arena_child(arena), .checkpoint = checkpoint};
    Megatron *state = megatron_state(&checkpoint->model);
    read_locals(&merger);
    merger.head = tied_head_name(merger.scratch, checkpoint->model.family);
    state->stages = count_layers_and_experts(&merger);
    for (int model_chunk = 0; model_chunk < stages_model_chunks(&state->stages); model_chunk++)
        merge_model_chunk(&merger, model_chunk, state->stages.bounds[model_chunk]);
    /* Every expert rank holds what is not an expert, and the last stage holds a tied embedding. */
    FOR_EACH(param, checkpoint->model.params) {
        check_known_replica(checkpoint, *param);
        copies_join_param(checkpoint, *param, map_get_at(&merger.holders, *param));
    }
    state->model_chunks = NEW_ARRAY(arena, Params *, checkpoint->model.templates.sets.count);
    for (size_t set = 0; set < checkpoint->model.templates.sets.count; set++)
        state->model_chunks[set] = list_model_chunks(&merger, set);
    checkpoint_identify(checkpoint);
    arena_clear(merger.scratch);
}
