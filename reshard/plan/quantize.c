#include "reshard/plan/quantize.h"

#include "reshard/base/pattern.h"

static bool is_grouped(const Plan *plan)
{
    return plan->view.quant && plan->view.quant->is_grouped;
}

void plan_check_codec(const Plan *plan, const Writer *writer)
{
    const Codec *codec = plan->view.quant;
    if (!codec || codec->use == writer->codecs)
        return;
    static const char *const homes[] = {
        [CODEC_FOR_SHARDS] = "a job's shards; give as=megatron",
        [CODEC_FOR_HF] = "a Hugging Face folder; give as=hf",
        [CODEC_FOR_GGUF] = "a GGUF file; give as=gguf",
    };
    refuse("%s: this view's files cannot express quant=%s, which is for %s, or leave out quant=",
           plan->source->label, codec->name, homes[codec->use]);
}

/* The weight's row in a layer's table of group scales, or -1. */
static int kind_of(const Plan *plan, const Param *param)
{
    const Strings *patterns = &plan->model->family->quant_int8;
    for (size_t kind = 0; kind < patterns->count && kind < INT8_KINDS; kind++)
        if (pattern_match(patterns->items[kind], param->name, NULL))
            return (int)kind;
    return -1;
}

static const Codec *choose_codec(const Plan *plan, const Param *param)
{
    if (!param->value.whole)
        return NULL;
    if (!plan->view.quant)
        return param->quantized ? param->quantized->codec : NULL;
    bool is_chosen = is_grouped(plan)
                         ? kind_of(plan, param) >= 0
                         : pattern_match_any(&plan->model->family->quant_rows, param->name, NULL);
    return is_chosen ? plan->view.quant : NULL;
}

static bool keeps_integers(const Plan *plan, const Param *param, const Codec *codec)
{
    return quantized_can_keep(param, plan->cuts[param->index], plan->sizes.mp) &&
           codec == param->quantized->codec;
}

static void check_weight(Plan *plan, Arena *scratch, const Param *param, const Codec *codec)
{
    const Logical *piece = plan_piece(scratch, plan, param, 0);
    const char *what = arena_printf(scratch, "%s of %s is %s %s on a rank", param->name, plan->model->label,
                                    piece->dtype->name, shape_text(scratch, &piece->shape));
    if (!dtype_is_computable(piece->dtype) || piece->shape.axes != 2 || !shape_elements(&piece->shape) ||
        shape_elements(&piece->shape) >> 48)
        refuse("%s, but quant= takes matrices of float32, float16 or bfloat16", what);
    const char *problem =
        codec->problem ? codec->problem(scratch, &piece->shape, &plan->codec_options) : NULL;
    if (problem)
        refuse("%s, %s", what, problem);
    if (piece->shape.size[1] % codec->values_per_byte)
        plan_refuse_size("%s, but quant=%s packs pairs of columns", what, codec->name);
    if (param->quantized && !keeps_integers(plan, param, codec))
        plan_notice(plan,
                    "%s is quantized rank by rank, so this view requantizes weights, which rounds them a "
                    "second time; its own scheme at a multiple of mp=%d is lossless",
                    plan->model->label, param->ranks);
}

void plan_quantization(Plan *plan)
{
    const Model *model = plan->model;
    const View *view = &plan->view;
    plan->codecs = NEW_ARRAY(plan->arena, const Codec *, model->params.count);
    plan->codec_options =
        (CodecOptions){view->bits, view->groups, view->extra_grouping, .mp = plan->sizes.mp};
    if (view->quant && plan->source->is_dequantized)
        plan_notice(plan,
                    "%s is quantized already, so quant= rounds its weights a second time; if you have the "
                    "unquantized model, mount that",
                    model->label);
    if (view->quant && view->quant->use != CODEC_FOR_SHARDS)
        return;

    Arena *scratch = arena_child(plan->arena);
    size_t counts[INT8_KINDS] = {0};
    FOR_EACH(param, model->params) {
        const Codec *codec = plan->codecs[(*param)->index] = choose_codec(plan, *param);
        if (!codec)
            continue;
        check_weight(plan, scratch, *param, codec);
        arena_clear(scratch);
        counts[codec->is_grouped ? kind_of(plan, *param) : 0]++;
    }
    if (!plan->view.quant)
        return;

    if (!counts[0] && !counts[1] && !counts[2] && !counts[3])
        refuse("quant=%s knows its weights by Megatron's names, which %s (family %s) does not have; give "
               "as=megatron, or use dtype= to make it smaller",
               view->quant->name, model->label, model->family->name);
    for (int kind = 1; is_grouped(plan) && kind < INT8_KINDS; kind++)
        if (counts[kind] != counts[0])
            refuse(
                "quant=%s needs one fused QKV, attention output, MLP input and MLP output in each layer, but "
                "%s has %zu, %zu, %zu and %zu in all; use quant=row8 or dtype= to make it smaller",
                view->quant->name, model->label, counts[0], counts[1], counts[2], counts[3]);
    if (is_grouped(plan))
        plan_notice(plan,
                    "quant=%s gives integer weights, which load_state_dict would copy into a float model "
                    "without an error: the reader must apply the scales in quant_scales",
                    plan->view.quant->name);
}

Encoded plan_encode(Arena *arena, const Plan *plan, const Param *param, int rank)
{
    const Codec *codec = plan_codec(plan, param);
    return codec->encode(arena, codec, plan_piece(arena, plan, param, rank), &plan->codec_options,
                         arena_printf(arena, "%s of %s", param->name, plan->model->label));
}

Encoded quantize_piece(Arena *arena, const Plan *plan, const Param *param, int rank, GroupScales *scales)
{
    const Codec *codec = plan_codec(plan, param);
    if (keeps_integers(plan, param, codec))
        return quantized_keep(arena, param, rank, plan->sizes.mp, plan->model->options->replicas);
    Encoded encoded = plan_encode(arena, plan, param, rank);
    int kind = codec->is_grouped ? kind_of(plan, param) : -1;
    if (kind >= 0) {
        PUSH(arena, scales->kinds[kind], logical_bytes(arena, encoded.scales));
        encoded.scales = NULL;
    }
    return encoded;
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
