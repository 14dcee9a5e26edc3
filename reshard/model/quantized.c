#include "reshard/model/quantized.h"

#include "reshard/family/pattern.h"

enum { ROWS, COLUMNS };

/* ---- One rank's weight, as floats ---- */

typedef struct {
    Logical logical;
    const Logical *values;
    const Logical *scales;
    int bits;
} Dequantized;

static const Recipe *select_dequantized(Arena *arena, const Logical *tensor, const Box *box)
{
    const Dequantized *self = (const Dequantized *)tensor;
    int64_t per_byte = 8 / self->bits;
    int64_t rows = box->shape.size[ROWS];
    int64_t first = box->start[COLUMNS] / per_byte;
    int64_t bytes = (box->start[COLUMNS] + box->shape.size[COLUMNS] + per_byte - 1) / per_byte - first;

    Quantized stored = {
        logical_select(arena, self->values, &(Box){{box->start[ROWS], first}, {2, {rows, bytes}}}),
        logical_select(arena, self->scales, &(Box){{box->start[ROWS]}, {1, {rows}}}),
    };
    const Logical *floats =
        logical_flat(arena, recipe_dequantize_rows(arena, stored, (uint64_t)rows, self->bits), FLOAT16,
                     &(Shape){2, {rows, bytes * per_byte}});
    return logical_select(arena, floats, &(Box){{0, box->start[COLUMNS] % per_byte}, box->shape});
}

static const Logical *dequantized(Arena *arena, const Logical *values, const Logical *scales, int bits)
{
    Dequantized *self = NEW(arena, Dequantized);
    *self = (Dequantized){{select_dequantized, FLOAT16, values->shape}, values, scales, bits};
    self->logical.shape.size[COLUMNS] *= 8 / bits;
    return &self->logical;
}

/* ---- Pairing ---- */

static void check_pair(Arena *arena, const Param *weight, const Param *scale, int rank)
{
    const Logical *values = weight->pieces[rank];
    const Logical *scales = scale->pieces[rank];
    int64_t elements = shape_elements(&values->shape);
    if (values->dtype != INT8 || values->shape.axes != 2 || !elements || elements >> 48 ||
        scales->dtype != FLOAT16 || !shape_equal(&scales->shape, &(Shape){1, {values->shape.size[ROWS]}}))
        refuse("%s of %s is %s %s and its scale %s %s, but a quantized weight is an int8 matrix with one "
               "float16 scale a row; start from the unquantized checkpoint",
               weight->name, weight->files[rank], values->dtype->name, shape_text(arena, &values->shape),
               scales->dtype->name, shape_text(arena, &scales->shape));
}

static void pair(Arena *arena, Param *weight, const Param *scale, int bits)
{
    if (weight->tied || weight->aliases.count || scale->tied || scale->aliases.count)
        refuse("%s of %s is both quantized and tied to another tensor; start from the unquantized checkpoint",
               weight->name, weight->files[0]);
    QuantizedRows *stored = NEW(arena, QuantizedRows);
    *stored = (QuantizedRows){bits, weight->pieces, scale->pieces};
    const Logical **floats = NEW_ARRAY(arena, const Logical *, (size_t)weight->ranks);
    for (int rank = 0; rank < weight->ranks; rank++) {
        check_pair(arena, weight, scale, rank);
        floats[rank] = dequantized(arena, stored->values[rank], stored->scales[rank], bits);
    }
    weight->quantized = stored;
    weight->pieces = floats;
}

static void forget(Arena *arena, Model *model, const Param *param)
{
    map_set(arena, &model->by_name, param->name, NULL);
    if (param->stored) {
        ViewKey key = view_key(object_as_tensor(param->stored[0]));
        *map_place(arena, &model->by_view, &key, sizeof key) = NULL;
    }
}

static void remove_forgotten(const Model *model, Params *params)
{
    size_t kept = 0;
    FOR_EACH(param, *params)
        if (map_get(&model->by_name, (*param)->name))
            params->items[kept++] = *param;
    params->count = kept;
}

void model_pair_scales(Arena *arena, Model *model, ShardSet *const *sets, size_t count,
                       const Strings *patterns, int bits)
{
    FOR_EACH(entry, model->params) {
        Param *weight = *entry;
        if (!weight->pieces || !pattern_match_any(patterns, weight->name, NULL))
            continue;
        const Param *scale = map_get(&model->by_name, arena_printf(arena, "%s_scale", weight->name));
        if (scale && scale->pieces && scale->ranks == weight->ranks) {
            pair(arena, weight, scale, bits);
            forget(arena, model, scale);
        }
    }
    remove_forgotten(model, &model->params);
    for (size_t i = 0; i < count; i++)
        remove_forgotten(model, &sets[i]->params);
    for (size_t i = 0; i < model->params.count; i++)
        model->params.items[i]->index = i;
}

/* ---- Cutting without loss ---- */

bool quantized_can_keep(const Param *param, const Cut *cut, int ranks)
{
    if (!param->quantized || !cut_equal(cut, &param->cut))
        return false;
    if (cut->axis == COLUMNS)
        return ranks % param->ranks == 0 && cut->section_count == 1;
    return cut->axis == ROWS || cut->copies == COPIES_EQUAL;
}

QuantizedPiece quantized_keep(Arena *arena, const Param *param, int rank, int ranks, Replicas replicas)
{
    const Cut *cut = &param->cut;
    const QuantizedRows *stored = param->quantized;
    const Logical *values = cut_join(arena, cut, stored->values, param->ranks, replicas, param->name);
    QuantizedPiece piece = {cut_piece(arena, cut, values, rank, ranks),
                            stored->scales[source_rank(rank, ranks, param->ranks)]};
    if (cut->axis != COLUMNS) {
        const Logical *scales = cut_join(arena, cut, stored->scales, param->ranks, replicas, param->name);
        piece.scale = cut_piece(arena, cut, scales, rank, ranks);
    }
    return piece;
}
