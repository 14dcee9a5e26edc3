#include "reshard/plan/builder.h"

#include "reshard/model/extras.h"
#include "reshard/plan/rewrite.h"

/* Tied tensors stay tied as long as they are cut alike. */
static const Param *owner_of(const Plan *plan, const Param *param)
{
    const Param *tied = param->tied;
    bool holds = tied && tied->value.whole == param->value.whole &&
                 cut_equal(plan->cuts[tied->index], plan->cuts[param->index]);
    return holds ? tied : param;
}

static OwnPiece *piece_new(Builder *builder, const Logical *tensor)
{
    Arena *arena = builder->arena;
    OwnPiece piece = {object_storage(arena, tensor->dtype, logical_bytes(arena, tensor)), &tensor->shape};
    return arena_copy(arena, &piece, sizeof piece);
}

static const OwnPiece *piece_of(Builder *builder, const Param *param)
{
    const Param *owner = owner_of(builder->plan, param);
    OwnPiece *piece = map_get_at(&builder->pieces, owner);
    if (!piece) {
        piece = piece_new(builder, plan_piece(builder->arena, builder->plan, owner, builder->rank));
        map_set_at(builder->objects, &builder->pieces, owner, piece);
    }
    return piece;
}

/* A copy of what the source pickled, wrappers and all, with other contents. */
static Object *refilled(Builder *builder, const Object *stored, Map *copies, const OwnPiece *contents)
{
    if (!stored)
        return object_tensor(builder->objects, contents->storage, contents->shape);
    Object *object = object_clone(builder->objects, stored, copies);
    object_refill(builder->objects, object, contents->storage, contents->shape);
    return object;
}

static void settle_extras(Builder *builder, const ShardSet *set, int from)
{
    Arena *arena = builder->arena;
    FOR_EACH(extra, set->extras) {
        const Object *stored = extra->stored[from];
        if (!stored || stored->kind != OBJECT_STORAGE)
            continue;
        Object *storage = object_storage(arena, extra->value->dtype, logical_bytes(arena, extra->value));
        storage->untyped = stored->untyped;
        if (recipe_size(storage->data) == recipe_size(stored->data) && storage->dtype == stored->dtype)
            map_set_at(builder->objects, &builder->copies, stored, storage);
    }
    FOR_EACH(extra, set->extras) {
        const Object *stored = extra->stored[from];
        if (stored && stored->kind == OBJECT_TENSOR)
            refilled(builder, stored, &builder->copies,
                     extra->follows ? piece_of(builder, extra->follows) : piece_new(builder, extra->value));
    }
}

Builder *builder_begin(Arena *arena, const Plan *plan, const ShardSet *set, int rank)
{
    int from = source_rank(rank, plan->sizes.mp, set->ranks);
    Builder *builder = NEW(arena, Builder);
    *builder = (Builder){.arena = arena,
                         .objects = arena_child(arena),
                         .plan = plan,
                         .rank = rank,
                         .source_rank = from,
                         .graph = set->shards[from].graph};
    settle_extras(builder, set, from);

    Object *root = builder->graph.root =
        object_clone(builder->objects, builder->graph.root, &builder->copies);
    FOR_EACH(key, plan->model->family->optimizer_keys)
        if (!set->keeps_optimizer && object_get(root, *key))
            object_set(arena, root, *key, object_none(arena));
    return builder;
}

Object *builder_copy_of(const Builder *builder, const Object *original)
{
    Object *copy = map_get_at(&builder->copies, original);
    if (!copy)
        refuse("the entries of %s leave no place for its tensors; restore its files",
               builder->plan->model->label);
    return copy;
}

Object *builder_weights(Builder *builder, const char *path)
{
    Object *weights = path ? object_path(builder->graph.root, path) : builder->graph.root;
    object_clear(weights);
    return weights;
}

static Object *innermost_dict(Arena *arena, Object *weights, const Param *param)
{
    FOR_EACH(level, param->nest) {
        Object *inner = object_find(weights, level->key);
        if (!inner) {
            bool is_plain = level->value->kind == OBJECT_DICT;
            inner = object_container(arena, OBJECT_DICT);
            inner = is_plain ? inner : object_call(arena, level->value->callable, level->value->arguments);
            inner->is_new = level->value->is_new;
            inner->is_mapping = true;
            inner->state = level->value->state;
            object_put(arena, weights, level->key, inner);
        }
        weights = inner;
    }
    return weights;
}

void builder_put(Builder *builder, Object *weights, const Param *param, const char *key)
{
    Arena *arena = builder->arena;
    const Plan *plan = builder->plan;
    Object *dict = innermost_dict(arena, weights, param);
    const Object *stored =
        param->stored ? param->stored[source_rank(builder->rank, plan->sizes.mp, param->ranks)] : NULL;
    key = key ? key : param->key;

    if (!param->value.whole) {
        object_set(builder->objects, dict, key, object_clone(builder->objects, stored, &builder->copies));
    } else if (plan_codec(plan, param)) {
        Encoded piece = quantize_piece(arena, plan, param, builder->rank, &builder->scales);
        object_set(builder->objects, dict, key,
                   refilled(builder, stored, NULL, piece_new(builder, piece.values)));
        if (piece.scales)
            object_set(builder->objects, dict, arena_printf(arena, "%s_scale", key),
                       logical_object(arena, piece.scales));
    } else {
        /* One object under two names must become two if the tie does not hold. */
        bool came_apart = param->tied && owner_of(plan, param) == param;
        object_set(builder->objects, dict, key,
                   refilled(builder, stored, came_apart ? NULL : &builder->copies, piece_of(builder, param)));
    }
}

const Recipe *builder_finish(Builder *builder)
{
    Arena *arena = builder->arena;
    const Logical *scales = group_scales_table(arena, &builder->scales);
    if (scales)
        object_set(arena, builder->graph.root, "quant_scales", logical_object(arena, scales));
    fields_apply(arena, &builder->plan->rewrites, builder->graph.root);
    const Recipe *file = torch_write(arena, builder->graph, !builder->plan->options->no_crc);
    arena_clear(builder->objects);
    return file;
}

const Recipe *builder_build_bare(Arena *arena, const VirtualFile *file)
{
    const ShardSet *set = file->subject;
    Builder *builder = builder_begin(arena, file->plan, set, file->place.mp);
    Object *weights = builder_weights(builder, NULL);
    FOR_EACH(param, set->params)
        builder_put(builder, weights, *param, NULL);
    return builder_finish(builder);
}
