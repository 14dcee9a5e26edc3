/* quant= for a Hugging Face folder: which weights are quantized, what their tensors are called, and the block
 * of config.json that tells a server so. */
#include <inttypes.h>

#include "reshard/layout/hf/hf.h"
#include "reshard/plan/quantize.h"
#include "reshard/plan/rewrite.h"

enum { LEAST_GROUP = 32 };

/* ---- Choosing the weights ---- */

/* A server fuses some linear layers, and takes them only if all or none are quantized. Returns the same name
 * for all of such a set, which starts with their pattern; NULL for a weight that is no linear layer's. */
static const char *fused_set(Arena *arena, const Plan *plan, const Param *param)
{
    Match match;
    FOR_EACH(pattern, plan->model->family->quant_linear)
        if (param->value.whole && param->value.whole->shape.axes == 2 &&
            pattern_match(*pattern, param->name, &match))
            return arena_printf(arena, "%s %.*s", *pattern, match.count ? (int)match.captures[0].size : 0,
                                match.count ? match.captures[0].text : "");
    return NULL;
}

/* On a CPU, transformers takes the size of a block from the shapes, and misreads a smaller one at an edge. */
static int64_t needed_multiple(const Codec *codec, int axis)
{
    return codec->scheme == KERNEL_PACKED && axis == COLUMNS ? LEAST_GROUP
           : codec->block[axis]                              ? codec->block[axis]
                                                             : 1;
}

static bool fits(const Codec *codec, const Shape *shape)
{
    return shape_elements(shape) && shape->size[ROWS] % needed_multiple(codec, ROWS) == 0 &&
           shape->size[COLUMNS] % needed_multiple(codec, COLUMNS) == 0;
}

static const char *misfit_text(Arena *arena, const Plan *plan, const Param *param)
{
    const Codec *codec = plan->view.quant;
    return arena_printf(arena, "%s of %s has shape %s, and quant=%s needs %s that divide by %" PRId64,
                        param->name, plan->model->label, shape_text(arena, &param->value.whole->shape),
                        codec->name, codec->block[ROWS] > 1 ? "sizes" : "rows",
                        needed_multiple(codec, COLUMNS));
}

/* Returns the first weight that the codec does not fit, or NULL. `misfits` gets the set of each. */
static const Param *find_misfits(Arena *scratch, const Plan *plan, Map *misfits)
{
    const Param *first = NULL;
    FOR_EACH(entry, plan->model->params) {
        const Param *param = *entry;
        const Logical *tensor = param->value.whole;
        const char *set = fused_set(scratch, plan, param);
        if (tensor && tensor->shape.axes == 3 && strstr(param->name, ".experts."))
            refuse("%s of %s holds a stack of experts, which quant=%s has no place for; use dtype= to make "
                   "it smaller",
                   param->name, plan->model->label, plan->view.quant->name);
        if (set && !dtype_is_computable(tensor->dtype))
            refuse("%s of %s is %s, but quant= takes matrices of float32, float16 or bfloat16", param->name,
                   plan->model->label, tensor->dtype->name);
        if (!set || fits(plan->view.quant, &tensor->shape))
            continue;
        if (strstr(set, "{expert}"))
            refuse("%s; servers need every expert quantized, so give quant=fp8, which fits any shape",
                   misfit_text(scratch, plan, param));
        map_set(scratch, misfits, set, (void *)param);
        first = first ? first : param;
    }
    return first;
}

/* The largest that divides every row, since one config has one. */
static void choose_group_size(Plan *plan)
{
    int64_t *size = &plan->codec_options.group_size;
    *size = plan->view.quant->block[COLUMNS];
    FOR_EACH(param, plan->model->params)
        if (plan_codec(plan, *param))
            *size = greatest_common_divisor(*size, (*param)->value.whole->shape.size[COLUMNS]);
    if (*size < plan->view.quant->block[COLUMNS])
        plan_notice(plan,
                    "%s has rows that do not divide by %" PRId64 ", so quant=%s takes groups of %" PRId64,
                    plan->model->label, plan->view.quant->block[COLUMNS], plan->view.quant->name, *size);
}

static void choose_weights(Plan *plan)
{
    const Codec *codec = plan->view.quant;
    Arena *scratch = arena_child(plan->arena);
    Map misfits = {0};
    const Param *misfit = find_misfits(scratch, plan, &misfits);
    size_t chosen = 0, left = 0;
    FOR_EACH(param, plan->model->params) {
        const char *set = fused_set(scratch, plan, *param);
        bool is_left = set && map_get(&misfits, set);
        plan->codecs[(*param)->index] = set && !is_left ? codec : NULL;
        chosen += set && !is_left;
        left += is_left;
    }
    if (!chosen && misfit)
        refuse("%s; give quant=fp8, which fits any shape", misfit_text(scratch, plan, misfit));
    if (!chosen)
        refuse("%s: ckptfs knows no linear layers of its model_type %s, so quant=%s has nothing to take; "
               "list them under \"quant_linear\" in rules=FILE",
               plan->model->label, value_text(scratch, facts_get(&plan->facts, "model_type")), codec->name);
    if (misfit)
        plan_notice(plan, "%s; %zu weights stay unquantized for that reason, as config.json says",
                    misfit_text(scratch, plan, misfit), left);
    if (codec->scheme == KERNEL_PACKED)
        choose_group_size(plan);
    arena_clear(scratch);
}

/* ---- The config ---- */

/* Every module with a matrix that stays as it is, but for embeddings. A tied head has no tensor, and is
 * listed too. A model that was saved without its head has names that a server puts a prefix before. */
static Object *list_unquantized(Plan *plan)
{
    Arena *arena = plan->arena;
    const char *head = object_text(facts_get(&plan->facts, "$usual_head_name"));
    const char *embeddings = object_text(facts_get(&plan->facts, "$embedding_names"));
    const char *prefixed = object_text(facts_get(&plan->facts, "$name_under_head"));
    Strings names = {0};
    if (head && !map_get(&plan->model->by_name, head))
        PUSH(arena, names, head);
    FOR_EACH(param, plan->model->params)
        if (!plan_codec(plan, *param) && (*param)->value.whole && (*param)->value.whole->shape.axes == 2 &&
            !(embeddings && pattern_match(embeddings, (*param)->name, NULL)))
            PUSH(arena, names, (*param)->name);
    Object *modules = object_container(arena, OBJECT_LIST);
    Match match;
    FOR_EACH(name, names) {
        if (!pattern_match("*.weight", *name, &match))
            continue;
        object_append(arena, modules, object_string(arena, pattern_fill(arena, "*", &match)));
        if (prefixed)
            object_append(arena, modules, object_string(arena, pattern_fill(arena, prefixed, &match)));
    }
    return modules;
}

void hf_plan_quantization(Plan *plan)
{
    Arena *arena = plan->arena;
    const Codec *codec = plan->view.quant;
    if (value_is_true(facts_get(&plan->facts, "is_quantized")))
        refuse("%s has a quantization_config of a kind that ckptfs cannot undo, so it cannot apply quant=%s; "
               "give the unquantized model",
               plan->model->label, codec->name);
    choose_weights(plan);
    facts_give(&plan->facts, "$quant", object_string(arena, codec->name));
    facts_give_count(&plan->facts, "$quant_bits", 8 / codec->values_per_byte);
    facts_give(&plan->facts, "$quant_is_packed", object_bool(arena, codec->scheme == KERNEL_PACKED));
    facts_give_count(&plan->facts, "$block_rows", codec->block[ROWS]);
    facts_give_count(&plan->facts, "$block_columns", codec->block[COLUMNS]);
    facts_give(&plan->facts, "$unquantized", list_unquantized(plan));
    facts_give_count(&plan->facts, "$group_size", plan->codec_options.group_size);
    Object *block = object_container(arena, OBJECT_DICT);
    assignments_make(&plan->facts, &plan->model->family->quant_config, block);
    plan_amend_json(plan, "config.json", "quantization_config", block);
}

/* ---- The tensors ---- */

static void add_tensor(Arena *arena, Object *tensors, const Param *param, const char *suffix,
                       const Logical *tensor)
{
    object_set(arena, tensors, arena_printf(arena, "%s%s", param->name, suffix),
               logical_object(arena, tensor));
}

void hf_add_quantized(Arena *arena, const Plan *plan, const Param *param, Object *tensors)
{
    KernelScheme scheme = plan_codec(plan, param)->scheme;
    Encoded encoded = plan_encode(arena, plan, param, 0);
    add_tensor(arena, tensors, param, scheme == KERNEL_PACKED ? "_packed" : "", encoded.values);
    add_tensor(arena, tensors, param, scheme == KERNEL_FP8_BLOCK ? "_scale_inv" : "_scale", encoded.scales);
    if (scheme != KERNEL_PACKED)
        return;
    const Recipe *sizes = recipe_literal(arena, param->value.whole->shape.size, 2 * sizeof(int64_t));
    add_tensor(arena, tensors, param, "_shape", logical_flat(arena, sizes, INT64, &(Shape){1, {2}}));
}
