/* From pieces to whole tensors. */
#include "reshard/model/model.h"

enum { NAMES_SHOWN = 5, ALIASES_TRIED = 8 };

const Rule *param_rule(const Param *param, const Family *family, Facts *facts)
{
    const Rule *rule = family_rule(family, facts, param->name);
    const Param *owner = param->tied ? param->tied : param;
    if (!rule && owner != param)
        rule = family_rule(family, facts, owner->name);
    for (size_t i = 0; !rule && i < owner->aliases.count && i < ALIASES_TRIED; i++)
        rule = family_rule(family, facts, owner->aliases.items[i]->name);
    return rule;
}

static void check_pieces_agree(Arena *arena, const Param *param)
{
    const Logical *first = param->pieces[0];
    for (int rank = 1; rank < param->ranks; rank++) {
        const Logical *other = param->pieces[rank];
        if (other->dtype != first->dtype || !shape_equal(&other->shape, &first->shape))
            refuse("%s is %s %s in %s but %s %s in %s; these shards do not belong together, so restore the "
                   "right "
                   "file",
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
    if (param->pieces)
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

static void lift_tensor(Arena *arena, Param *param, Facts *facts, Replicas replicas)
{
    param->cut = cut_from_rule(param->rule, facts, param->name, &param->pieces[0]->shape);
    if (param->cut.copies != COPIES_OWN)
        check_pieces_agree(arena, param);
    const char *label = arena_printf(arena, "%s of %s", param->name, param->files[0]);
    if (param->tied && param->tied->whole && cut_equal(&param->cut, &param->tied->cut))
        param->whole = param->tied->whole;
    else
        param->whole = cut_join(arena, &param->cut, param->pieces, param->ranks, replicas, label);
}

static void refuse_unknown(Arena *arena, const Params *unknown, const Family *family)
{
    Buffer names = {0};
    for (size_t i = 0; i < unknown->count && i < NAMES_SHOWN; i++)
        buffer_printf(arena, &names, "%s%s %s", i ? ", " : "", unknown->items[i]->name,
                      shape_text(arena, &unknown->items[i]->pieces[0]->shape));
    if (unknown->count > NAMES_SHOWN)
        buffer_printf(arena, &names, " and %zu more", unknown->count - NAMES_SHOWN);
    refuse("%s: no rule of the family %s covers %s; say how it is cut in rules=FILE, or give "
           "unknown=replicate if "
           "every rank holds all of it",
           unknown->items[0]->files[0], family->name, names.items);
}

void model_lift(Arena *arena, Model *model, const Family *family, Facts *facts, const SourceOptions *options)
{
    Arena *scratch = arena_child(arena);
    Params unknown = {0};
    FOR_EACH(entry, model->params) {
        Param *param = *entry;
        param->rule = param_rule(param, family, facts);
        bool is_own = param->rule && param->rule->copies == COPIES_OWN;
        if (!is_own && is_opaque(scratch, param))
            refuse("%s of %s is not a plain dense tensor of at most %d axes, so it cannot be cut; if each "
                   "rank may keep its own, say \"copies\": \"own\" in rules=FILE",
                   param->name, param->files[0], MAX_AXES);
        if (!param->pieces && !is_own)
            check_objects_agree(param);

        if (!param->pieces)
            param->cut = (Cut){.axis = NOT_CUT, .copies = COPIES_OWN};
        else if (param->rule || options->replicate_unknown)
            lift_tensor(arena, param, facts, options->replicas);
        else
            PUSH(arena, unknown, param);
    }
    if (unknown.count)
        refuse_unknown(arena, &unknown, family);
}
