#include "reshard/plan/shapes.h"

#include <inttypes.h>

enum { UNKNOWN = -1 };

/* A rule covers many tensors, so its shape is worked out once. */
static const Shape *predict(Facts *facts, Map *predictions, const Rule *rule)
{
    Shape *shape = map_get_at(predictions, rule);
    if (shape)
        return shape;
    map_set_at(facts->arena, predictions, rule, shape = NEW(facts->arena, Shape));
    FOR_EACH(size, rule->shape) {
        int64_t value;
        shape->size[shape->axes++] = object_integer(facts_evaluate(facts, *size), &value) ? value : UNKNOWN;
    }
    return shape;
}

static const char *prediction_text(Arena *arena, const Shape *shape, int64_t axes)
{
    Buffer text = {0};
    for (int64_t axis = 0; axis < shape->axes && axis < axes; axis++)
        buffer_printf(arena, &text, "%s%s", axis ? ", " : "",
                      shape->size[axis] == UNKNOWN ? "any"
                                                   : arena_printf(arena, "%" PRId64, shape->size[axis]));
    return arena_printf(arena, "[%s]", text.items);
}

typedef enum {
    FITS,
    DIFFERS, /* on an axis that is not cut, so the cut may still be right */
    CONTRADICTS,
} Fit;

static Fit fit_of(const Param *param, const Shape *predicted)
{
    Shape shape = param->value.whole->shape;
    if (!shape.axes || !shape_elements(&shape))
        return FITS;
    if (shape.axes > predicted->axes)
        return param->cut->axis == NOT_CUT ? DIFFERS : CONTRADICTS;
    shape.size[shape.axes - 1] *= dtype_packing(param->value.whole->dtype);
    Fit fit = FITS;
    for (int64_t axis = 0; axis < shape.axes; axis++) {
        if (predicted->size[axis] == UNKNOWN || predicted->size[axis] == shape.size[axis])
            continue;
        bool looks_cut = predicted->size[axis] == shape.size[axis] * param->ranks;
        if (axis == param->cut->axis || looks_cut)
            return CONTRADICTS;
        fit = DIFFERS;
    }
    return fit;
}

static const char *misfit_text(Arena *arena, const Param *param, const Shape *predicted)
{
    return arena_printf(
        arena,
        "%s of %s comes to the shape %s when it is taken as %s (%s), but the model's settings "
        "call for %s; check heads=, kv_heads= and the configuration, or give it a rule of its "
        "own in rules=FILE",
        param->name, param->files[0], shape_text(arena, &param->value.whole->shape),
        cut_text(arena, param->cut), param->rule->place,
        prediction_text(arena, predicted, param->value.whole->shape.axes));
}

/* A model that the built-in rules do not cover may have a second tower, with sizes of its own. */
static bool outgrows_family(const Model *source)
{
    FOR_EACH(param, source->params)
        if ((*param)->value.whole && (!(*param)->rule || (*param)->rule->is_users))
            return true;
    return false;
}

static void check_shapes(Plan *plan, const Model *source, Facts *facts)
{
    bool is_extended = outgrows_family(source);
    Facts settings = model_facts_of_wholes(facts->arena, source);
    Map predictions = {0};
    const char *doubt = NULL;
    FOR_EACH(entry, source->params) {
        const Param *param = *entry;
        if (!param->value.whole || !param->rule || !param->rule->shape.count)
            continue;
        bool may_differ = is_extended && !param->rule->is_users;
        if (may_differ && param->cut->axis == NOT_CUT)
            continue;
        const Shape *predicted =
            predict(param->rule->is_derived ? &settings : facts, &predictions, param->rule);
        Fit fit = fit_of(param, predicted);
        if (fit == CONTRADICTS && !may_differ)
            plan_refuse_size("%s", misfit_text(facts->arena, param, predicted));
        if (fit != FITS && !doubt)
            doubt = misfit_text(facts->arena, param, predicted);
    }
    if (doubt)
        doubts_add(plan->arena, &plan->doubts, "%s", doubt);
}

static bool is_settled(const Plan *plan, const char *name)
{
    return name &&
           (options_given(plan->options, name) || strings_contain(&plan->source->family->users_facts, name));
}

void plan_check_shapes(Plan *plan, const Model *source)
{
    Arena *scratch = arena_child(plan->arena);
    Facts facts = model_facts(scratch, source);
    check_shapes(plan, source, &facts);
    FOR_EACH(check, source->family->doubts)
        if (!is_settled(plan, check->unless) && !value_is_true(facts_evaluate(&facts, check->condition)))
            doubts_add(plan->arena, &plan->doubts, "%s: %s", source->label,
                       facts_format(&facts, check->message));
    arena_clear(scratch);
}
