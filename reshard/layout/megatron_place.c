/* Dealing a model to the stages and expert ranks of a view. */
#include <sys/param.h>

#include "reshard/family/pattern.h"
#include "reshard/layout/megatron.h"
#include "reshard/view/writer.h"

/* ---- Seating ---- */

static int count_local_experts(const Plan *plan)
{
    const Checkpoint *checkpoint = plan->checkpoint;
    int experts = megatron_count(&checkpoint->model, &checkpoint->family->experts, "expert");
    int ep = plan->sizes.ep;
    if (!experts && ep > 1)
        refuse("%s has no experts; leave out ep=", checkpoint->folder->label);
    if (experts % ep == 0)
        return experts / ep;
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

static bool same_module(const char *name, const char *other)
{
    const char *dot = strrchr(name, '.');
    return dot && !strncmp(name, other, (size_t)(dot - name) + 1);
}

static Seating *seat_model(Plan *plan)
{
    Arena *arena = plan->arena;
    const Checkpoint *checkpoint = plan->checkpoint;
    int layers = megatron_count(&checkpoint->model, &checkpoint->family->layers, "layer");
    Stages source = checkpoint->layout == &megatron_layout && checkpoint->state
                        ? ((const Megatron *)checkpoint->state)->stages
                        : stages_even(arena, layers, 1, 1);
    Seating *seating = NEW(arena, Seating);
    seating->stages = megatron_stages(plan, &source);
    int local_experts = count_local_experts(plan);

    const Param *head = tied_head(plan);
    Seat head_seat = {head, head ? head->key : NULL, stages_chunks(&seating->stages) - 1, EVERY_EXPERT_RANK};
    FOR_EACH(param, checkpoint->model.params) {
        if (head && same_module(head->name, (*param)->name)) {
            PUSH(arena, seating->seats, head_seat);
            head = NULL;
        }
        PUSH(arena, seating->seats, seat_param(plan, &seating->stages, local_experts, *param));
    }
    if (head)
        PUSH(arena, seating->seats, head_seat);
    return seating;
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
    const Seating *seating = file->subject;
    const Grid *sizes = &plan->sizes;
    const Grid *source = &plan->checkpoint->sizes;
    const ShardSet *set = megatron_set(plan->checkpoint, source_rank(file->place.pp, sizes->pp, source->pp),
                                       source_rank(file->place.ep, sizes->ep, source->ep));
    Writer *writer = writer_begin(arena, plan, set, file->place.mp);
    Object *root = writer->document.root;
    make_room(arena, root, source->vpp, sizes->vpp);
    for (int round = 0; round < sizes->vpp; round++) {
        Object *weights = object_get(root, megatron_weights_key(arena, round, sizes->vpp));
        int chunk = stages_chunk(&seating->stages, file->place.pp, round);
        FOR_EACH(seat, seating->seats)
            if (seat_is_in(seat, chunk, file->place.ep))
                writer_put(writer, weights, seat->param, seat->key);
    }
    return writer_finish(writer);
}

static const char *place_text(Arena *arena, const Grid *sizes, const Grid *place)
{
    return arena_printf(arena, "mp=%d%s%s", place->mp,
                        sizes->pp > 1 ? arena_printf(arena, ",pp=%d", place->pp) : "",
                        sizes->ep > 1 ? arena_printf(arena, ",ep=%d", place->ep) : "");
}

void megatron_place(Plan *plan, const char *prefix)
{
    Arena *arena = plan->arena;
    const Grid *sizes = &plan->sizes;
    const Seating *seating = seat_model(plan);
    Grid place = {0};
    for (place.mp = 0; place.mp < sizes->mp; place.mp++) {
        for (place.pp = 0; place.pp < sizes->pp; place.pp++) {
            for (place.ep = 0; place.ep < sizes->ep; place.ep++) {
                const char *folder = path_join(arena, prefix, megatron_folder(arena, sizes, &place));
                plan_add(plan, (VirtualFile){.path = path_join(arena, folder, "model_optim_rng.pt"),
                                             .build = build_shard,
                                             .subject = seating,
                                             .place = place,
                                             .rank = place_text(arena, sizes, &place)});
            }
        }
    }
}
