/* Which layers each stage of the source held. ZeRO names them; any other optimizer only has a size. */
#include <errno.h>

#include "reshard/base/pattern.h"
#include "reshard/layout/pipeline/pipeline.h"
#include "reshard/optimizer/verdict.h"

static const char TIED_PREFIX[] = "tied_modules.";

const Layer *pipeline_first_layer(const Pipeline *pipeline)
{
    FOR_EACH(layer, pipeline->layers)
        if (layer->set->params.count)
            return layer;
    return NULL;
}

NamedParams pipeline_stage_params(Arena *arena, const Pipeline *pipeline, const Layer *tied, const Span *span)
{
    NamedParams params = {0};
    if (span->has_tied)
        FOR_EACH(param, tied->set->params)
            PUSH(arena, params,
                 (NamedParam){*param, arena_printf(arena, "%s%s.%s", TIED_PREFIX, pipeline->tied_key,
                                                   name_in_layer(*param))});
    for (size_t i = span->begin; i < span->end; i++) {
        const Layer *layer = &pipeline->layers.items[i];
        if (layer != tied && !layer->is_tied)
            FOR_EACH(param, layer->set->params)
                PUSH(arena, params, (NamedParam){*param, (*param)->name});
    }
    return params;
}

typedef struct {
    Arena *arena;
    Checkpoint *checkpoint;
    Pipeline *pipeline;
    int pp;
    Span *spans;
    const Object **shapes; /* each stage's `param_shapes` */
} Search;

static void tie_layer(Pipeline *pipeline, size_t index)
{
    pipeline->layers.items[index].is_tied = true;
    if (!pipeline->tied)
        pipeline->tied = &pipeline->layers.items[index];
}

/* ---- By the names in `param_shapes` ---- */

typedef struct {
    const char *name;
    const Object *shape;
} Named;

typedef VECTOR(Named) NamedShapes;

static NamedShapes stage_names(const Search *search, int stage)
{
    NamedShapes names = {0};
    if (search->shapes[stage])
        FOR_EACH(group, search->shapes[stage]->items)
            FOR_EACH(member, (*group)->members)
                PUSH(search->arena, names, (Named){value_text(search->arena, member->key), member->value});
    return names;
}

/* The name within the tied module, or NULL if this one is not in it. */
static const char *tied_member(Search *search, const char *name)
{
    Pipeline *pipeline = search->pipeline;
    if (strncmp(name, TIED_PREFIX, strlen(TIED_PREFIX)) != 0)
        return NULL;
    name += strlen(TIED_PREFIX);
    const char *key = arena_copy(search->arena, name, strcspn(name, "."));
    if (pipeline->is_tied_known && strcmp(key, pipeline->tied_key) != 0)
        refuse("%s has more than one tied module, `%s` and `%s`, and no file records where each is used",
               search->checkpoint->folder->label, pipeline->tied_key, key);
    pipeline->tied_key = key;
    pipeline->is_tied_known = true;
    return name + strlen(key) + (name[strlen(key)] == '.');
}

static bool holds_all(const Search *search, const Layer *layer, const NamedShapes *members)
{
    FOR_EACH(member, *members) {
        const Param *param = map_get(&search->checkpoint->model.by_name,
                                     arena_printf(search->arena, "%d.%s", layer->position, member->name));
        Shape shape;
        if (!param || !param->value.pieces || !object_shape(member->shape, &shape) ||
            !shape_equal(&shape, &param->value.pieces[0]->shape))
            return false;
    }
    return true;
}

/* The tied module is saved under a position, but named by its key. A frozen layer is not named either. */
static void find_tied_layers(Search *search, const bool *is_named, const NamedShapes *members)
{
    Pipeline *pipeline = search->pipeline;
    for (size_t i = 0; i < pipeline->layers.count; i++)
        if (!is_named[i] && holds_all(search, &pipeline->layers.items[i], members))
            tie_layer(pipeline, i);
    if (!pipeline->tied)
        refuse_code(ENOENT, "no layer file in %s holds %s of the tied module `%s`; restore the missing one",
                    search->checkpoint->folder->label, members->items[0].name, pipeline->tied_key);
}

static void find_by_names(Search *search)
{
    Pipeline *pipeline = search->pipeline;
    bool *is_named = NEW_ARRAY(search->arena, bool, pipeline->layers.count);
    Map layer_of = {0};
    FOR_EACH(layer, pipeline->layers)
        FOR_EACH(param, layer->set->params)
            map_set(search->arena, &layer_of, (*param)->name, layer);

    NamedShapes tied = {0};
    for (int stage = 0; stage < search->pp; stage++) {
        Span *span = &search->spans[stage];
        span->begin = span->end = stage ? span[-1].end : 0;
        NamedShapes names = stage_names(search, stage);
        FOR_EACH(named, names) {
            const char *in_tied = tied_member(search, named->name);
            if (in_tied) {
                PUSH(search->arena, tied, (Named){in_tied, named->shape});
                span->has_tied = true;
                continue;
            }
            const Layer *layer = map_get(&layer_of, named->name);
            if (!layer)
                refuse_code(ENOENT, "%s trained %s, which no layer file holds; restore the missing one",
                            pipeline->stages[stage]->names[0], named->name);
            size_t index = (size_t)(layer - pipeline->layers.items);
            if (index < span->begin)
                refuse("%s trained %s, which an earlier stage holds", pipeline->stages[stage]->names[0],
                       named->name);
            is_named[index] = true;
            span->end = index < span->end ? span->end : index + 1;
        }
    }
    search->spans[search->pp - 1].end = pipeline->layers.count;
    pipeline->is_tied_known = true;
    if (tied.count)
        find_tied_layers(search, is_named, &tied);
}

/* ---- By the size of each stage's optimizer ---- */

/* Buffers are listed under the name that their stage knows them by, which for a tied module is not ours. */
static Map buffer_names(const Search *search, const Layer *first)
{
    Map buffers = {0};
    for (int stage = 0; stage < search->pp; stage++) {
        const Object *list =
            object_get(search->pipeline->stages[stage]->shards[0].graph.root, "buffer_names");
        for (size_t i = 0; object_is_sequence(list) && i < list->items.count; i++) {
            const char *name = value_text(search->arena, list->items.items[i]);
            const char *dot = strncmp(name, TIED_PREFIX, strlen(TIED_PREFIX))
                                  ? NULL
                                  : strchr(name + strlen(TIED_PREFIX), '.');
            if (dot) {
                const char *key = name + strlen(TIED_PREFIX);
                search->pipeline->tied_key = arena_copy(search->arena, key, (size_t)(dot - key));
                name = arena_printf(search->arena, "%d%s", first->position, dot);
            }
            map_set(search->arena, &buffers, name, list->items.items[i]);
        }
    }
    return buffers;
}

static int64_t layer_size(const Search *search, const Layer *layer, const Map *buffers, bool in_elements)
{
    int64_t size = 0;
    FOR_EACH(entry, layer->set->params) {
        const Param *param = *entry;
        if (param->value.pieces && param->value.pieces[0]->dtype->floating && !param->tied &&
            !map_get(buffers, param->name) &&
            !pattern_match_any(&search->checkpoint->model.family->untrained, param->name, NULL))
            size += in_elements ? shape_elements(&param->value.pieces[0]->shape) : 1;
    }
    return size;
}

/* Each stage takes layers until its optimizer is full. What the last has left over is the tied module. */
static void find_by_sizes(Search *search)
{
    Pipeline *pipeline = search->pipeline;
    const Layer *first = pipeline_first_layer(pipeline);
    if (!first)
        refuse("the layer files of %s hold no tensors", search->checkpoint->folder->label);
    Map buffers = buffer_names(search, first);
    size_t next = 0;
    for (int stage = 0; stage < search->pp; stage++) {
        OptimizerSize left = optimizer_size(search->arena, pipeline->stages[stage]);
        bool is_last = stage == search->pp - 1;
        search->spans[stage].begin = next;
        for (; next < pipeline->layers.count && (left.size > 0 || is_last); next++)
            left.size -= layer_size(search, &pipeline->layers.items[next], &buffers, left.in_elements);
        search->spans[stage].end = next;

        if (is_last && left.size && left.size == layer_size(search, first, &buffers, left.in_elements)) {
            tie_layer(pipeline, (size_t)(first - pipeline->layers.items));
            search->spans[0].has_tied = search->spans[stage].has_tied = true;
        } else if (left.size) {
            refuse(
                "the optimizer in %s fits no run of layers; restore any layer file that is missing, or list "
                "frozen tensors under \"untrained\" in rules=FILE",
                pipeline->stages[stage]->names[0]);
        }
    }
    pipeline->is_tied_known = true;
}

/* ---- Either way ---- */

static void search_spans(void *argument)
{
    Search *search = argument;
    if (search->shapes[0])
        find_by_names(search);
    else if (search->pp == 1)
        search->spans[0].end = search->pipeline->layers.count;
    else if (!object_is_none(optimizer_in(search->pipeline->stages[0], 0)))
        find_by_sizes(search);
    else
        return;
    search->pipeline->spans = search->spans;
}

void pipeline_find_spans(Checkpoint *checkpoint, Pipeline *pipeline)
{
    Arena *arena = checkpoint->folder->arena;
    int pp = checkpoint->model.sizes.pp;
    Search search = {arena,
                     checkpoint,
                     pipeline,
                     pp,
                     NEW_ARRAY(arena, Span, (size_t)pp),
                     NEW_ARRAY(arena, const Object *, (size_t)pp)};
    for (int stage = 0; stage < pp; stage++)
        search.shapes[stage] = zero_stage_shapes(checkpoint, pipeline->stages[stage], stage);
    Error error;
    pipeline->tied_key = "embed";
    if (attempt_nested(search_spans, &search, &error))
        return;
    /* A layer that is known to be missing is missing from the weights too. */
    if (error.code == ENOENT)
        refuse("%s", error.message);
    if (checkpoint->folder->with_optimizer)
        optimizer_refuse("%s", error.message);
    pipeline->is_tied_known = false;
}
