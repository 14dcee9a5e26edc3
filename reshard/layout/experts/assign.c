/* Which rank holds which experts. */
#include "reshard/layout/experts/experts.h"

const char *experts_optimizer_name(Arena *arena, int rank)
{
    return arena_printf(arena, "expp_rank_%d_mp_rank_00_optim_states.pt", rank);
}

const ExpertLayer *experts_indivisible(const Experts *experts, int ep)
{
    FOR_EACH(layer, experts->layers)
        if (layer->files.count % (size_t)ep)
            return layer;
    return NULL;
}

/* The first rank's experts have the same numbers on their rank as in the model, so they lend their names. */
static void add_layer(Arena *arena, const ExpertLayer *layer, int rank, int ep, NamedParams *params)
{
    size_t count = layer->files.count / (size_t)ep;
    for (size_t local = 0; local < count; local++) {
        const Params *own = &layer->files.items[(size_t)rank * count + local]->params;
        for (size_t i = 0; i < own->count; i++)
            PUSH(arena, *params,
                 (NamedParam){own->items[i], layer->files.items[local]->params.items[i]->name});
    }
}

NamedParams experts_params(Arena *arena, const Experts *experts, int rank, int ep)
{
    NamedParams dense = named_params(arena, experts->set);
    NamedParams params = {0};
    size_t next = 0;
    FOR_EACH(layer, experts->layers) {
        for (; next < layer->position; next++)
            PUSH(arena, params, dense.items[next]);
        add_layer(arena, layer, rank, ep, &params);
    }
    for (; next < dense.count; next++)
        PUSH(arena, params, dense.items[next]);
    return params;
}

Team experts_team(const Experts *experts, int rank, int ep, int dp)
{
    const Object *root = experts->set->shards[0].graph.root;
    if (value_is_true(object_path(root, "ds_config.use_data_before_expert_parallelism")))
        return (Team){rank * (dp / ep), 1, dp / ep};
    return (Team){rank, ep, dp / ep};
}
