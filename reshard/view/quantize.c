#include "reshard/view/quantize.h"

#include <inttypes.h>

#include "reshard/family/pattern.h"

static int int8_kind(const Plan *plan, const Param *param)
{
    const Strings *patterns = &plan->checkpoint->family->quant_int8;
    for (size_t kind = 0; kind < patterns->count && kind < INT8_KINDS; kind++)
        if (pattern_match(patterns->items[kind], param->name, NULL))
            return (int)kind;
    return -1;
}

bool plan_quantizes(const Plan *plan, const Param *param)
{
    if (!param->whole)
        return false;
    if (plan->view.quant == QUANT_NONE)
        return param->quantized != NULL;
    if (plan->view.quant == QUANT_INT8)
        return int8_kind(plan, param) >= 0;
    return pattern_match_any(&plan->checkpoint->family->quant_rows, param->name, NULL);
}

/* DeepSpeed tells an MLP by its shape alone, so at some sizes it takes other weights for one. So must we. */
static int64_t group_count(const Plan *plan, const Shape *shape)
{
    int64_t rows = shape->size[0];
    int64_t columns = shape->size[1];
    bool looks_like_mlp = plan->sizes.mp * rows == 4 * columns || plan->sizes.mp * columns == 4 * rows;
    return (int64_t)plan->view.groups * (plan->view.extra_grouping && looks_like_mlp ? 2 : 1);
}

static int row_bits(const Plan *plan, const Param *param)
{
    if (plan->view.quant == QUANT_NONE)
        return param->quantized->bits;
    return plan->view.quant == QUANT_ROW4 ? 4 : 8;
}

static bool keeps_integers(const Plan *plan, const Param *param)
{
    return plan->view.quant != QUANT_INT8 &&
           quantized_can_keep(param, &plan->cuts[param->index], plan->sizes.mp) &&
           row_bits(plan, param) == param->quantized->bits;
}

static void check_weight(Plan *plan, Arena *scratch, const Param *param)
{
    const Logical *piece = plan_piece(scratch, plan, param, 0);
    const char *what =
        arena_printf(scratch, "%s of %s is %s %s on a rank", param->name, plan->checkpoint->folder->label,
                     piece->dtype->name, shape_text(scratch, &piece->shape));
    if (!dtype_is_computable(piece->dtype) || piece->shape.axes != 2 || !shape_elements(&piece->shape) ||
        shape_elements(&piece->shape) >> 48)
        refuse("%s, but quant= takes matrices of float32, float16 or bfloat16", what);
    if (plan->view.quant == QUANT_INT8 && group_count(plan, &piece->shape) > shape_elements(&piece->shape))
        refuse("%s, too small for %" PRId64 " groups; give a smaller groups=", what,
               group_count(plan, &piece->shape));
    if (plan->view.quant != QUANT_INT8 && row_bits(plan, param) == 4 && piece->shape.size[1] % 2)
        plan_refuse_size("%s, but quant=row4 packs pairs of columns", what);
    if (param->quantized && !keeps_integers(plan, param))
        plan_notice(plan,
                    "%s is quantized rank by rank, so this view requantizes weights, which rounds them a "
                    "second time; its own scheme at a multiple of mp=%d is lossless",
                    plan->checkpoint->folder->label, param->ranks);
}

void plan_quantization(Plan *plan)
{
    const Checkpoint *checkpoint = plan->checkpoint;
    bool is_int8 = plan->view.quant == QUANT_INT8;
    Arena *scratch = arena_child(plan->arena);
    size_t counts[INT8_KINDS] = {0};
    FOR_EACH(param, checkpoint->model.params) {
        if (!plan_quantizes(plan, *param))
            continue;
        check_weight(plan, scratch, *param);
        arena_clear(scratch);
        counts[is_int8 ? int8_kind(plan, *param) : 0]++;
    }
    if (plan->view.quant == QUANT_NONE)
        return;

    bool whole_layers = counts[0] > 0;
    for (int kind = 1; is_int8 && kind < INT8_KINDS; kind++)
        whole_layers &= counts[kind] == counts[0];
    if (!whole_layers)
        refuse("quant= is defined for layers of attention.query_key_value, attention.dense, "
               "mlp.dense_h_to_4h and "
               "mlp.dense_4h_to_h, which the model in %s (family %s) is not made of; use dtype= to make it "
               "smaller",
               checkpoint->folder->label, checkpoint->family->name);
    if (is_int8)
        plan_notice(plan,
                    "quant=int8 gives integer weights, which load_state_dict would copy into a float model "
                    "without complaint: the reader must apply the scales in quant_scales");
}

/* DeepSpeed makes groups of `elements / groups`; what is left over makes more of them, and a short last one.
 */
static Quantized quantize_groups(Arena *arena, const Plan *plan, const Logical *piece, const char *label)
{
    const Recipe *bytes = logical_bytes(arena, piece);
    int bits = plan->view.bits;
    uint64_t group =
        (uint64_t)(shape_elements(&piece->shape) / group_count(plan, &piece->shape)) * piece->dtype->size;
    uint64_t rest = recipe_size(bytes) % group;
    uint64_t even = recipe_size(bytes) - rest;
    Quantized full = recipe_quantize_groups(arena, recipe_slice(arena, bytes, 0, even), piece->dtype,
                                            even / group, bits, label);
    if (!rest)
        return full;
    Quantized last =
        recipe_quantize_groups(arena, recipe_slice(arena, bytes, even, rest), piece->dtype, 1, bits, label);
    return (Quantized){recipe_concat(arena, (const Recipe *[]){full.values, last.values}, 2),
                       recipe_concat(arena, (const Recipe *[]){full.scales, last.scales}, 2)};
}

QuantizedPiece quantize_piece(Arena *arena, const Plan *plan, const Param *param, int rank,
                              GroupScales *scales)
{
    if (keeps_integers(plan, param))
        return quantized_keep(arena, param, rank, plan->sizes.mp,
                              plan->checkpoint->folder->site->options->source.replicas);
    const Logical *piece = plan_piece(arena, plan, param, rank);
    const char *label = arena_printf(arena, "%s of %s", param->name, plan->checkpoint->folder->label);
    Shape shape = piece->shape;
    if (plan->view.quant == QUANT_INT8) {
        Quantized groups = quantize_groups(arena, plan, piece, label);
        int kind = int8_kind(plan, param);
        if (kind >= 0)
            PUSH(arena, scales->kinds[kind], groups.scales);
        return (QuantizedPiece){logical_flat(arena, groups.values, INT8, &shape), NULL};
    }
    Quantized rows = recipe_quantize_rows(arena, logical_bytes(arena, piece), piece->dtype,
                                          (uint64_t)shape.size[0], row_bits(plan, param), label);
    shape.size[1] = shape.size[1] * row_bits(plan, param) / 8;
    return (QuantizedPiece){logical_flat(arena, rows.values, INT8, &shape),
                            logical_flat(arena, rows.scales, FLOAT16, &(Shape){1, {shape.size[0]}})};
}

const Logical *group_scales_table(Arena *arena, const GroupScales *scales)
{
    size_t layers = scales->kinds[0].count;
    uint64_t widest = 0;
    for (int kind = 0; kind < INT8_KINDS; kind++) {
        if (scales->kinds[kind].count != layers)
            refuse("quant=int8 needs all four weights of a layer in one file");
        FOR_EACH(row, scales->kinds[kind])
            widest = recipe_size(*row) > widest ? recipe_size(*row) : widest;
    }
    if (!layers)
        return NULL;

    VECTOR(const Recipe *) parts = {0};
    for (size_t i = 0; i < layers * INT8_KINDS; i++) {
        const Recipe *row = scales->kinds[i % INT8_KINDS].items[i / INT8_KINDS];
        PUSH(arena, parts, row);
        PUSH(arena, parts, recipe_zeros(arena, widest - recipe_size(row)));
    }
    Shape shape = {3, {(int64_t)layers, INT8_KINDS, (int64_t)(widest / FLOAT32->size)}};
    return logical_flat(arena, recipe_concat(arena, parts.items, parts.count), FLOAT32, &shape);
}
