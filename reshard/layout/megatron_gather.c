/* From the chunks of all stages and expert ranks to the model that a job with one of each would hold. */
#include <inttypes.h>
#include <sys/param.h>

#include "reshard/layout/copies.h"
#include "reshard/layout/megatron.h"

typedef struct {
    Arena *arena;
    Checkpoint *checkpoint;
    Model *locals;     /* under the files' own names, by chunk and then by expert rank */
    int local_experts; /* on one expert rank */
    Map holders;       /* the local params that are copies of one of the model's, by its address */
    Map adopted;       /* the model's param, by the address of a local one */
} Gathering;

static Model *local_model(const Gathering *gathering, int chunk, int expert_rank)
{
    return &gathering->locals[chunk * gathering->checkpoint->sizes.ep + expert_rank];
}

/* The family says how to rename, so it is first told from the names as they are. */
static void gather_locals(Gathering *gathering)
{
    Arena *arena = gathering->arena;
    Checkpoint *checkpoint = gathering->checkpoint;
    const Grid *sizes = &checkpoint->sizes;
    gathering->locals = NEW_ARRAY(arena, Model, checkpoint->sets.count * (size_t)sizes->vpp);
    Model *local = gathering->locals;
    for (int round = 0; round < sizes->vpp; round++) {
        FOR_EACH(set, checkpoint->sets) {
            model_gather(arena, local, *set, megatron_weights_key(arena, round, sizes->vpp), NULL);
            FOR_EACH(param, local->params)
                PUSH(arena, checkpoint->model.params, *param);
            local++;
        }
    }
    checkpoint_identify(checkpoint);
    checkpoint->model = (Model){0};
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
static void count_layers_and_experts(Gathering *gathering, Stages *stages)
{
    Checkpoint *checkpoint = gathering->checkpoint;
    const Family *family = checkpoint->family;
    *stages = (Stages){checkpoint->sizes.pp, checkpoint->sizes.vpp, NULL};
    int *bounds = NEW_ARRAY(gathering->arena, int, (size_t)stages_chunks(stages) + 1);
    stages->bounds = bounds;
    for (int chunk = 0; chunk < stages_chunks(stages); chunk++) {
        const Model *local = local_model(gathering, chunk, 0);
        int experts = megatron_count(local, &family->experts, "expert");
        bounds[chunk + 1] = bounds[chunk] + megatron_count(local, &family->layers, "layer");
        gathering->local_experts = MAX(gathering->local_experts, experts);
    }
    check_count(checkpoint, "layers", stages_layers(stages));
    check_count(checkpoint, "experts", gathering->local_experts * checkpoint->sizes.ep);
}

/* ---- Adopting ---- */

static void add_holder(Gathering *gathering, Param *param, const Param *local)
{
    Holders *holders = map_get_at(&gathering->holders, param);
    if (!holders)
        map_set_at(gathering->arena, &gathering->holders, param, holders = NEW(gathering->arena, Holders));
    PUSH(gathering->arena, *holders, local);
    map_set_at(gathering->arena, &gathering->adopted, local, param);
}

/* The embedding, if this is the last stage's copy of it. */
static Param *tied_embedding(Checkpoint *checkpoint, const char *name, const char *head)
{
    const Family *family = checkpoint->family;
    if (checkpoint->sizes.pp == 1 || !family->tied_to || strcmp(name, head) != 0 ||
        !value_is_true(facts_get(&checkpoint->facts, "head_is_tied")))
        return NULL;
    return map_get(&checkpoint->model.by_name, family->tied_to);
}

static void adopt(Gathering *gathering, const Param *local, int first_layer, int expert_rank)
{
    Arena *arena = gathering->arena;
    Checkpoint *checkpoint = gathering->checkpoint;
    const Family *family = checkpoint->family;
    /* Such as the `encoder` of a stage with no layers. */
    if (checkpoint->sizes.pp > 1 && object_is_mapping(local->stored[0]))
        return;
    Param named =
        megatron_renumber(arena, family, local, first_layer, expert_rank * gathering->local_experts);
    Param *param = tied_embedding(checkpoint, named.name, megatron_head_name(arena, family));
    if (!param && checkpoint->sizes.pp > 1)
        megatron_check_staged(family, &named);
    param = param ? param : map_get(&checkpoint->model.by_name, named.name);
    if (!param) {
        param = model_add(arena, &checkpoint->model, named.name, local->files, local->ranks);
        param->key = named.key;
        param->nest = named.nest;
        param->stored = local->stored;
        param->pieces = local->pieces;
        Param *owner = local->tied ? map_get_at(&gathering->adopted, local->tied) : NULL;
        if (owner)
            param_tie(arena, param, owner);
    }
    add_holder(gathering, param, local);
}

static const Param *counterpart(const Gathering *gathering, int chunk, int expert_rank, const Param *first)
{
    const Checkpoint *checkpoint = gathering->checkpoint;
    const Model *local = local_model(gathering, chunk, expert_rank);
    const Param *param = map_get(&local->by_name, first->name);
    if (param && local->params.count == local_model(gathering, chunk, 0)->params.count)
        return param;
    const ShardSet *set =
        checkpoint->sets.items[chunk % checkpoint->sizes.pp * checkpoint->sizes.ep + expert_rank];
    refuse("%s and %s hold different tensors; these shards do not belong together, so restore the right file",
           first->files[0], set->names[0]);
}

/* The order is that of one expert rank, with each run of experts followed by the same run of the others. */
static void adopt_chunk(Gathering *gathering, int chunk, int first_layer)
{
    const Checkpoint *checkpoint = gathering->checkpoint;
    const Strings *experts = &checkpoint->family->experts;
    const Params *params = &local_model(gathering, chunk, 0)->params;
    for (size_t start = 0, end; start < params->count; start = end) {
        for (end = start;
             end < params->count && megatron_number(experts, "expert", params->items[end]->name) >= 0;)
            end++;
        end = MAX(end, start + 1);
        for (int expert_rank = 0; expert_rank < checkpoint->sizes.ep; expert_rank++)
            for (size_t i = start; i < end; i++)
                adopt(gathering, counterpart(gathering, chunk, expert_rank, params->items[i]), first_layer,
                      expert_rank);
    }
}

/* ---- Listing ---- */

/* Optimizers go by the order in which a job makes its parameters, but BERT saves its tied head last. */
static void move_head_up(Checkpoint *checkpoint, Params *chunk)
{
    const Family *family = checkpoint->family;
    Param *last = chunk->count ? chunk->items[chunk->count - 1] : NULL;
    if (!last || !family->tied_to || strcmp(last->name, family->tied_to) != 0)
        return;
    const char *head = megatron_head_name(checkpoint->folder->arena, family);
    size_t place = chunk->count - 1;
    for (; place && megatron_follows_head(chunk->items[place - 1], head, last); place--)
        chunk->items[place] = chunk->items[place - 1];
    chunk->items[place] = last;
}

static void list_chunks(const Gathering *gathering, Megatron *state)
{
    Arena *arena = gathering->arena;
    Checkpoint *checkpoint = gathering->checkpoint;
    size_t count = checkpoint->sets.count * (size_t)checkpoint->sizes.vpp;
    state->chunks = NEW_ARRAY(arena, Params, count);
    FOR_EACH(set, checkpoint->sets)
        (*set)->params = (Params){0};
    for (size_t i = 0; i < count; i++) {
        FOR_EACH(local, gathering->locals[i].params) {
            Param *param = map_get_at(&gathering->adopted, *local);
            if (!param)
                continue;
            PUSH(arena, state->chunks[i], param);
            PUSH(arena, checkpoint->sets.items[i % checkpoint->sets.count]->params, param);
        }
        move_head_up(checkpoint, &state->chunks[i]);
    }
}

void megatron_gather(Checkpoint *checkpoint)
{
    Gathering gathering = {.arena = checkpoint->folder->arena, .checkpoint = checkpoint};
    Stages *stages = &((Megatron *)checkpoint->state)->stages;
    gather_locals(&gathering);
    count_layers_and_experts(&gathering, stages);
    for (int chunk = 0; chunk < stages_chunks(stages); chunk++)
        adopt_chunk(&gathering, chunk, stages->bounds[chunk]);
    /* Every expert rank holds what is not an expert, and the last stage holds a tied embedding. */
    FOR_EACH(param, checkpoint->model.params)
        copies_join_param(checkpoint, *param, map_get_at(&gathering.holders, *param));
    list_chunks(&gathering, checkpoint->state);
    checkpoint_identify(checkpoint);
}
