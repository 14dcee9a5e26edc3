#include "reshard/model/join.h"

enum { NAMES_SHOWN = 5, ALIASES_TRIED = 8 };

const Rule *param_rule(const Param *param, const Family *family, Facts *facts)
{
    const Rule *rule = family_rule(family, facts, param->source_name);
    const Param *owner = param_owner(param);
    if (!rule && owner != param)
        rule = family_rule(family, facts, owner->source_name);
    for (size_t i = 0; !rule && i < owner->aliases.count && i < ALIASES_TRIED; i++)
        rule = family_rule(family, facts, owner->aliases.items[i]->source_name);
    return rule && param->stated && !rule->is_users ? NULL : rule;
}

size_t model_count_covered(const Model *model, const Family *family)
{
    size_t covered = 0;
    FOR_EACH(param, model->params)
        covered += family_names(family, (*param)->name);
    return covered;
}

static void check_pieces_agree(Arena *arena, const Param *param)
{
    const Logical *first = param->value.pieces[0];
    for (int rank = 1; rank < param->ranks; rank++) {
        const Logical *other = param->value.pieces[rank];
        Shape shape = other->shape;
        if (param->cut->widths)
            shape.size[param->cut->axis] = first->shape.size[param->cut->axis];
        if (other->dtype != first->dtype || !shape_equal(&shape, &first->shape))
            refuse("%s is %s %s in %s but %s %s in %s; these shards do not belong together, so restore the "
                   "right file",
                   param->name, first->dtype->name, shape_text(arena, &first->shape), param->files[0],
                   other->dtype->name, shape_text(arena, &other->shape), param->files[rank]);
    }
}

static bool note_storage(void *found, Object *object, const char *path)
{
    (void)path;
    *(bool *)found |= object->kind == OBJECT_STORAGE || object->kind == OBJECT_TENSOR;
    return !*(bool *)found;
}

/* Such an entry has values that no rule can cut, or that are not its bytes. */
static bool is_opaque(Arena *scratch, const Param *param)
{
    if (param->value.pieces)
        return param->stored && object_as_tensor(param->stored[0])->flags;
    const Object *stored = param->stored[0];
    if (param->rule && param->rule->axis && !object_is_none(stored))
        return true;
    bool found = object_is_exotic_tensor(stored);
    object_walk(scratch, stored, note_storage, &found);
    arena_clear(scratch);
    return found;
}

/* A view's rank gets one source rank's copy, so what differs, a NumPy array say, would be lost. */
static void check_objects_agree(const Param *param)
{
    for (int rank = 1; rank < param->ranks; rank++)
        if (!object_equal(param->stored[0], param->stored[rank]))
            refuse("%s is no tensor, and differs between %s and %s; if each rank may keep its own, say "
                   "\"copies\": \"own\" in rules=FILE",
                   param->name, param->files[0], param->files[rank]);
}

static void join_tensor(Arena *arena, Arena *scratch, Param *param, Replicas replicas)
{
    if (param->cut->copies != COPIES_OWN && param->cut != &cut_unknown)
        check_pieces_agree(arena, param);
    const char *label =
        param->ranks > 1 ? arena_printf(scratch, "%s of %s", param->name, param->files[0]) : param->name;
    if (param->tied && param->tied->value.whole && cut_equal(param->cut, param->tied->cut))
        param->value.whole = param->tied->value.whole;
    else
        param->value.whole = cut_join(arena, param->cut, param->value.pieces, param->ranks, replicas, label);
}

static const Cut *find_cut(const Model *model, const Param *param, Facts *facts)
{
    if (param->rule)
        return rule_cut(param->rule, facts, param->name, &param->value.pieces[0]->shape);
    if (param->stated && param->stated != &cut_unknown)
        return param->stated;
    return model->options->replicate_unknown ? &cut_replicated : &cut_unknown;
}

void model_join(Arena *arena, Model *model, Facts *facts)
{
    Arena *scratch = arena_child(arena);
    FOR_EACH(entry, model->params) {
        Param *param = *entry;
        param->source_name = param->name;
        param->rule = param_rule(param, model->family, facts);
        bool is_own = param->rule && param->rule->copies == COPIES_OWN;
        if (!is_own && is_opaque(scratch, param))
            refuse("%s of %s is not a plain dense tensor of at most %d axes, so it cannot be cut; if each "
                   "rank may keep its own, say \"copies\": \"own\" in rules=FILE",
                   param->name, param->files[0], MAX_AXES);
        if (param->value.pieces) {
            param->cut = find_cut(model, param, facts);
            join_tensor(arena, scratch, param, model->options->replicas);
            arena_clear(scratch);
        } else {
            param->cut = &cut_private;
            if (!is_own)
                check_objects_agree(param);
        }
    }
}

void model_require_cuts(Arena *arena, const Model *model)
{
    const char *file = NULL;
    Buffer names = {0};
    size_t count = 0;
    FOR_EACH(entry, model->params) {
        const Param *param = *entry;
        if (param->cut != &cut_unknown || ++count > NAMES_SHOWN)
            continue;
        buffer_printf(arena, &names, "%s%s %s", file ? ", " : "", param->source_name,
                      shape_text(arena, &param->value.pieces[0]->shape));
        file = file ? file : param->files[0];
    }
    if (count > NAMES_SHOWN)
        buffer_printf(arena, &names, " and %zu more", count - NAMES_SHOWN);
    if (!count)
        return;
    Facts facts = model_facts(arena, model);
    bool is_quantized =
        family_is_hugging_face(model->family) && value_is_true(facts_get(&facts, "is_quantized"));
    refuse("%s: no rule of the family %s covers %s; say how it is cut in rules=FILE, or give "
           "unknown=replicate if every rank holds all of it%s",
           file, model->family->name, names.items,
           is_quantized ? "; it is quantized, and dtype=bf16 dequantizes only the quant_methods fp8, "
                          "fbgemm_fp8, mxfp4 and compressed-tensors"
                        : "");
}
