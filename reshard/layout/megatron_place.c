/* Dealing a model to the stages and expert ranks of a view. */
#include <sys/param.h>

#include "reshard/family/pattern.h"
#include "reshard/layout/megatron_optimizer.h"

enum { EVERY_EXPERT_RANK = -1 };

/* Where a view keeps one of the model's entries. */
typedef struct {
    const Param *param; /* for the tied head, the embedding under another name */
    const char *key;
    int chunk;
    int expert_rank;
} Seat;

typedef VECTOR(Seat) Seats;

/* What the shards of one stage and expert rank hold. */
typedef struct {
    const ShardSet *like;
    Seats *rounds;
    const OptimizerPlan *optimizer;
} Contents;

/* ---- Seating ---- */

/* At least 1, so that it can divide. */
static int count_local_experts(const Plan *plan)
{
    const Checkpoint *checkpoint = plan->checkpoint;
    int experts = megatron_count(&checkpoint->model, &checkpoint->family->experts, "expert");
    int ep = plan->sizes.ep;
    if (!experts && ep > 1)
        refuse("%s has no experts; leave out ep=", checkpoint->folder->label);
    if (experts % ep == 0)
        return MAX(experts / ep, 1);
    Buffer valid = {0};
    for (int size = 1; size <= MIN(experts, MAX_RANKS); size++)
        if (experts % size == 0)
            buffer_printf(plan->arena, &valid, " %d", size);
    refuse("ep=%d does not divide the %d experts of %s; valid sizes:%s", ep, experts,
           checkpoint->folder->label, valid.items);
}

static Seat seat_param(const Plan *plan, const Stages *stages, int local_experts, const Param *param)
{
    const Family *family = plan->checkpoint->family;
    int layer = megatron_number(&family->layers, "layer", param->name);
    int expert = megatron_number(&family->experts, "expert", param->name);
    Seat seat = {.param = param, .expert_rank = expert < 0 ? EVERY_EXPERT_RANK : expert / local_experts};
    if (stages->pp > 1)
        megatron_check_staged(family, param);
    if (layer >= 0)
        seat.chunk = stages_find(stages, layer);
    else if (!pattern_match_any(&family->first_stage, param->name, NULL))
        seat.chunk = stages_chunks(stages) - 1;
    seat.key = megatron_renumber(plan->arena, family, param, -stages->bounds[seat.chunk],
                                 -seat.expert_rank * local_experts)
                   .key;
    return seat;
}

/* The embedding under the head's name, if the last stage needs a copy of it; else NULL. */
static const Param *tied_head(Plan *plan)
{
    Arena *arena = plan->arena;
    const Family *family = plan->checkpoint->family;
    const Map *by_name = &plan->checkpoint->model.by_name;
    const Param *embedding = family->tied_to && family->tied_head ? map_get(by_name, family->tied_to) : NULL;
    const char *name = megatron_head_name(arena, family);
    if (plan->sizes.pp == 1 || !embedding || map_get(by_name, name) ||
        value_is_true(facts_get(&plan->facts, "has_own_head")))
        return NULL;

    Param *head = NEW(arena, Param);
    *head = *embedding;
    head->name = name;
    head->key = family->tied_head;
    memset(&head->nest, 0, sizeof head->nest);
    for (const char *slash; (slash = strchr(head->key, '/')); head->key = slash + 1)
        PUSH(arena, head->nest,
             (Member){object_string(arena, arena_copy(arena, head->key, (size_t)(slash - head->key))),
                      object_ordered_dict(arena)});
    return head;
}

/* The seats of each chunk, in the order of its state dict. */
static Seats *seat_model(Plan *plan, const Stages *stages)
{
    Arena *arena = plan->arena;
    const Params *params = &plan->checkpoint->model.params;
    int local_experts = count_local_experts(plan);
    int last = stages_chunks(stages) - 1;
    Seats *chunks = NEW_ARRAY(arena, Seats, (size_t)last + 1);
    const Param *head = tied_head(plan);
    FOR_EACH(param, *params) {
        if (head && megatron_follows_head(*param, head->name, params->items[head->index])) {
            PUSH(arena, chunks[last], (Seat){head, head->key, last, EVERY_EXPERT_RANK});
            head = NULL;
        }
        Seat seat = seat_param(plan, stages, local_experts, *param);
        PUSH(arena, chunks[seat.chunk], seat);
    }
    if (head)
        PUSH(arena, chunks[last], (Seat){head, head->key, last, EVERY_EXPERT_RANK});
    return chunks;
}

static const Contents *plan_contents(Plan *plan, const Stages *stages, const Seats *chunks, Grid place)
{
    Arena *arena = plan->arena;
    const Checkpoint *checkpoint = plan->checkpoint;
    Contents *contents = NEW(arena, Contents);
    contents->like = checkpoint->sets.items[megatron_nearest_set(plan, &place)];
    contents->rounds = NEW_ARRAY(arena, Seats, (size_t)stages->vpp);
    Params *params = NEW_ARRAY(arena, Params, (size_t)stages->vpp);
    for (int round = 0; round < stages->vpp; round++) {
        FOR_EACH(seat, chunks[stages_chunk(stages, place.pp, round)]) {
            if (seat->expert_rank != EVERY_EXPERT_RANK && seat->expert_rank != place.ep)
                continue;
            PUSH(arena, contents->rounds[round], *seat);
            PUSH(arena, params[round], checkpoint->model.params.items[seat->param->index]);
        }
    }
    contents->optimizer = megatron_optimizer_plan(plan, stages, place, params);
    return contents;
}

/* ---- Building ---- */

/* Replaces the source's dicts of weights with an empty one for each round, where the first of them stood. */
static void make_room(Arena *arena, Object *root, int source_vpp, int vpp)
{
    const Object *first = object_get(root, megatron_weights_key(arena, 0, source_vpp));
    if (!object_is_mapping(first))
        refuse("a Megatron shard needs a dict under `model`");
    Map old = {0};
    for (int round = 0; round < source_vpp; round++) {
        const char *key = megatron_weights_key(arena, round, source_vpp);
        object_clear(object_get(root, key));
        map_set(arena, &old, key, root);
    }
    const Member *members = root->members.items;
    size_t count = root->members.count;
    object_clear(root);
    for (size_t i = 0; i < count; i++) {
        const char *key = object_text(members[i].key);
        if (!key || !map_get(&old, key))
            object_put(arena, root, members[i].key, members[i].value);
        else if (members[i].value == first)
            for (int round = 0; round < vpp; round++)
                object_put(arena, root, object_string(arena, megatron_weights_key(arena, round, vpp)),
                           object_clone(arena, first, NULL));
    }
}

static const Recipe *build_shard(Arena *arena, const VirtualFile *file)
{
    const Plan *plan = file->plan;
    const Contents *contents = file->subject;
    int vpp = plan->sizes.vpp;
    Writer *writer = writer_begin(arena, plan, contents->like, file->place.mp);
    make_room(arena, writer->document.root, plan->checkpoint->sizes.vpp, vpp);
    for (int round = 0; round < vpp; round++) {
        Object *weights = object_get(writer->document.root, megatron_weights_key(arena, round, vpp));
        FOR_EACH(seat, contents->rounds[round])
            writer_put(writer, weights, seat->param, seat->key);
    }
    megatron_optimizer_put(writer, contents->optimizer);
    return writer_finish(writer);
}

static void add_shards(Plan *plan, const char *prefix, const Contents *contents, Grid place)
{
    Arena *arena = plan->arena;
    for (place.mp = 0; place.mp < plan->sizes.mp; place.mp++) {
        const char *folder = path_join(arena, prefix, megatron_folder(arena, &plan->sizes, &place));
        plan_add(plan, (VirtualFile){.path = path_join(arena, folder, "model_optim_rng.pt"),
                                     .build = build_shard,
                                     .subject = contents,
                                     .place = place,
                                     .rank = megatron_place_text(arena, &plan->sizes, &place)});
    }
}

void megatron_place(Plan *plan, const char *prefix)
{
    const Checkpoint *checkpoint = plan->checkpoint;
    int layers = megatron_count(&checkpoint->model, &checkpoint->family->layers, "layer");
    const Megatron *state = megatron_state(checkpoint);
    Stages source = state ? state->stages : stages_even(plan->arena, layers, 1, 1);
    Stages stages = megatron_stages(plan, &source);
    const Seats *chunks = seat_model(plan, &stages);
    Grid place = {0};
    for (place.pp = 0; place.pp < plan->sizes.pp; place.pp++)
        for (place.ep = 0; place.ep < plan->sizes.ep; place.ep++)
            add_shards(plan, prefix, plan_contents(plan, &stages, chunks, place), place);
}
