#include "reshard/view/writer.h"

#include "reshard/model/extras.h"
#include "reshard/view/rewrite.h"

/* Tied tensors stay tied as long as they are cut alike. */
static const Param *owner_of(const Plan *plan, const Param *param)
{
    const Param *tied = param->tied;
    bool holds =
        tied && tied->whole == param->whole && cut_equal(&plan->cuts[tied->index], &plan->cuts[param->index]);
    return holds ? tied : param;
}

static const Tensor *piece_of(Writer *writer, const Param *param)
{
    const Param *owner = owner_of(writer->plan, param);
    Tensor *piece = map_get_at(&writer->storages, owner);
    if (!piece) {
        piece = logical_object(writer->arena, plan_piece(writer->arena, writer->plan, owner, writer->rank))
                    ->tensor;
        map_set_at(writer->arena, &writer->storages, owner, piece);
    }
    return piece;
}

/* A copy of what the source pickled, wrappers and all, with other contents. */
static Object *refilled(Writer *writer, const Object *stored, Map *copies, const Tensor *contents)
{
    if (!stored)
        return object_tensor(writer->arena, contents->storage, &contents->shape);
    Object *object = object_clone(writer->arena, stored, copies);
    object_refill(object, contents->storage, &contents->shape);
    return object;
}

static void settle_extras(Writer *writer, const ShardSet *set, int from)
{
    Arena *arena = writer->arena;
    FOR_EACH(extra, set->extras) {
        const Object *stored = extra->stored[from];
        if (!stored || stored->kind != OBJECT_STORAGE)
            continue;
        Object *storage = object_storage(arena, extra->value->dtype, logical_bytes(arena, extra->value));
        storage->untyped = stored->untyped;
        if (recipe_size(storage->data) == recipe_size(stored->data) && storage->dtype == stored->dtype)
            map_set_at(arena, &writer->copies, stored, storage);
    }
    FOR_EACH(extra, set->extras) {
        const Object *stored = extra->stored[from];
        if (stored && stored->kind == OBJECT_TENSOR)
            refilled(writer, stored, &writer->copies,
                     extra->follows ? piece_of(writer, extra->follows)
                                    : logical_object(arena, extra->value)->tensor);
    }
}

Writer *writer_begin(Arena *arena, const Plan *plan, const ShardSet *set, int rank)
{
    int from = source_rank(rank, plan->sizes.mp, set->ranks);
    Writer *writer = NEW(arena, Writer);
    *writer = (Writer){.arena = arena, .plan = plan, .rank = rank, .document = set->shards[from].document};
    settle_extras(writer, set, from);

    Object *root = writer->document.root = object_clone(arena, writer->document.root, &writer->copies);
    FOR_EACH(key, plan->checkpoint->family->optimizer_keys)
        if (object_get(root, *key))
            object_set(arena, root, *key, object_none(arena));
    return writer;
}

Object *writer_weights(Writer *writer, const char *path)
{
    Object *weights = path ? object_path(writer->document.root, path) : writer->document.root;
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

void writer_put(Writer *writer, Object *weights, const Param *param, const char *key)
{
    Arena *arena = writer->arena;
    const Plan *plan = writer->plan;
    Object *dict = innermost_dict(arena, weights, param);
    const Object *stored =
        param->stored ? param->stored[source_rank(writer->rank, plan->sizes.mp, param->ranks)] : NULL;
    key = key ? key : param->key;

    if (!param->whole) {
        object_set(arena, dict, key, object_clone(arena, stored, &writer->copies));
    } else if (plan_quantizes(plan, param)) {
        QuantizedPiece piece = quantize_piece(arena, plan, param, writer->rank, &writer->scales);
        object_set(arena, dict, key,
                   refilled(writer, stored, NULL, logical_object(arena, piece.weight)->tensor));
        if (piece.scale)
            object_set(arena, dict, arena_printf(arena, "%s_scale", key), logical_object(arena, piece.scale));
    } else {
        /* One object under two names must become two if the tie does not hold. */
        bool came_apart = param->tied && owner_of(plan, param) == param;
        object_set(arena, dict, key,
                   refilled(writer, stored, came_apart ? NULL : &writer->copies, piece_of(writer, param)));
    }
}

const Recipe *writer_finish(Writer *writer)
{
    Arena *arena = writer->arena;
    const Logical *scales = group_scales_table(arena, &writer->scales);
    if (scales)
        object_set(arena, writer->document.root, "quant_scales", logical_object(arena, scales));
    settings_apply(arena, &writer->plan->rewrites, writer->document.root);
    return torch_write(arena, writer->document, !writer->plan->checkpoint->folder->site->options->no_crc);
}

const Recipe *writer_build_bare(Arena *arena, const VirtualFile *file)
{
    const ShardSet *set = file->subject;
    Writer *writer = writer_begin(arena, file->plan, set, file->place.mp);
    Object *weights = writer_weights(writer, NULL);
    FOR_EACH(param, set->params)
        writer_put(writer, weights, *param, NULL);
    return writer_finish(writer);
}
