#include "reshard/model/quantized.h"

#include "reshard/base/pattern.h"

/* ---- Pairing ---- */

static void check_pair(Arena *arena, const Param *weight, const Param *scale, int rank)
{
    const Logical *values = weight->value.pieces[rank];
    const Logical *scales = scale->value.pieces[rank];
    int64_t elements = shape_elements(&values->shape);
    if (values->dtype != INT8 || values->shape.axes != 2 || !elements || elements >> 48 ||
        scales->dtype != FLOAT16 || !shape_equal(&scales->shape, &(Shape){1, {values->shape.size[ROWS]}}))
        refuse("%s of %s is %s %s and its scale %s %s, but a quantized weight is an int8 matrix with one "
               "float16 scale a row; start from the unquantized checkpoint",
               weight->name, weight->files[rank], values->dtype->name, shape_text(arena, &values->shape),
               scales->dtype->name, shape_text(arena, &scales->shape));
}

static void pair(Arena *arena, Param *weight, const Param *scale, const Codec *codec)
{
    if (weight->tied || weight->aliases.count || scale->tied || scale->aliases.count)
        refuse("%s of %s is both quantized and tied to another tensor; start from the unquantized checkpoint",
               weight->name, weight->files[0]);
    QuantizedRows *stored = NEW(arena, QuantizedRows);
    *stored = (QuantizedRows){codec, weight->value.pieces, scale->value.pieces};
    const Logical **floats = NEW_ARRAY(arena, const Logical *, (size_t)weight->ranks);
    for (int rank = 0; rank < weight->ranks; rank++) {
        check_pair(arena, weight, scale, rank);
        floats[rank] =
            codec->decode(arena, codec, (Encoded){stored->values[rank], stored->scales[rank]}, NULL);
    }
    weight->quantized = stored;
    weight->value.pieces = floats;
}

void model_pair_scales(Arena *arena, Model *model, const Codec *codec)
{
    FOR_EACH(entry, model->params) {
        Param *weight = *entry;
        if (!weight->value.pieces || !pattern_match_any(&model->family->quant_rows, weight->name, NULL))
            continue;
        const Param *scale = map_get(&model->by_name, arena_printf(arena, "%s_scale", weight->name));
        if (scale && scale->value.pieces && scale->ranks == weight->ranks) {
            pair(arena, weight, scale, codec);
            model_forget(arena, model, scale);
        }
    }
    model_remove_forgotten(model);
}

/* ---- Cutting without loss ---- */

bool quantized_can_keep(const Param *param, const Cut *cut, int ranks)
{
    if (!param->quantized || !cut_equal(cut, param->cut))
        return false;
    if (cut->axis == COLUMNS)
        return ranks % param->ranks == 0 && cut->section_count == 1;
    return cut->axis == ROWS || cut->copies == COPIES_EQUAL || cut == &cut_unknown;
}

Encoded quantized_keep(Arena *arena, const Param *param, int rank, int ranks, Replicas replicas)
{
    const Cut *cut = param->cut;
    const QuantizedRows *stored = param->quantized;
    if (cut == &cut_unknown)
        return (Encoded){stored->values[rank], stored->scales[rank]};
    const Logical *values = cut_join(arena, cut, stored->values, param->ranks, replicas, param->name);
    Encoded piece = {cut_piece(arena, cut, values, rank, ranks),
                     stored->scales[source_rank(rank, ranks, param->ranks)]};
    if (cut->axis != COLUMNS) {
        const Logical *scales = cut_join(arena, cut, stored->scales, param->ranks, replicas, param->name);
        piece.scales = cut_piece(arena, cut, scales, rank, ranks);
    }
    return piece;
}
