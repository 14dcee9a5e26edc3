/* Which layers each stage of a view holds. The facts that the rules give for it are in docs/rules.md. */
#include <sys/param.h>

#include "reshard/base/pattern.h"
#include "reshard/layout/pipeline/pipeline.h"
#include "reshard/plan/stages.h"

enum { MAX_BALANCING_STEPS = 1 << 26, NOWHERE = -1 };

typedef struct {
    Plan *plan;
    const Pipeline *pipeline;
    const char *label;
    const Layer *tied;
    int head;  /* the position of the tied head, or NOWHERE if nothing names one */
    int count; /* of positions, with a file or not */
} List;

static int position_fact(const List *list, const char *name)
{
    int64_t value = facts_count(&list->plan->facts, name);
    if (value > MAX_POSITIONS)
        refuse("%s: `%s` is beyond the %d positions that a pipeline may have", list->label, name,
               MAX_POSITIONS);
    return (int)value;
}

/* The optimizer's state decides, or else the rules. Failing both, a sole position without a file is a tied
 * head. */
static const Layer *find_tied(const List *list)
{
    const Pipeline *pipeline = list->pipeline;
    if (pipeline->is_tied_known)
        return pipeline->tied;
    const Object *is_tied = facts_get(&list->plan->facts, "is_tied");
    bool has_sole_gap = (size_t)list->count == pipeline->layers.count + 1;
    return (is_tied ? value_is_true(is_tied) : has_sole_gap) ? pipeline_first_layer(pipeline) : NULL;
}

static bool head_has_file(const List *list)
{
    FOR_EACH(layer, list->pipeline->layers)
        if (layer->is_tied && layer != list->tied)
            return true;
    return false;
}

static List describe_list(Plan *plan, const Pipeline *pipeline)
{
    const View *view = &plan->view;
    List list = {plan, pipeline, plan->model->label, .head = NOWHERE};
    int least = pipeline->layers.items[pipeline->layers.count - 1].position + 1;
    int given = view->stage_bounds ? view->stages[view->stage_bounds - 1] : position_fact(&list, "positions");
    list.count = given ? given : least;
    list.tied = find_tied(&list);

    if (list.tied && !head_has_file(&list)) {
        bool has_gap = (size_t)(least - list.tied->position) >
                       pipeline->layers.count - (size_t)(list.tied - pipeline->layers.items);
        list.head = position_fact(&list, "head_position");
        if (!list.head)
            list.head = has_gap ? NOWHERE : least;
        least = MAX(least, list.head + 1);
    }
    if (given && (given < least || given > MAX_POSITIONS))
        refuse("%s has at least %d positions in its list of layers%s, not %d; end stages= with their number",
               list.label, least, list.head == NOWHERE ? "" : ", counting the tied head", given);
    list.count = given ? given : least;
    return list;
}

/* ---- Where the stages begin ---- */

typedef struct {
    int most, least; /* the weights of the heaviest and the lightest stage */
    int begin;       /* of the last stage */
    bool exists;
} Division;

/* DeepSpeed's partition_balanced(), with its choice among equals. `before` sums the weights. */
static Stages stages_balanced(Arena *arena, const int *before, int count, int pp)
{
    size_t width = (size_t)count + 1;
    Division *best = NEW_ARRAY(arena, Division, width * ((size_t)pp + 1));
    best[0] = (Division){.least = INT32_MAX, .exists = true};
    for (size_t stages = 1; stages <= (size_t)pp; stages++) {
        for (int end = (int)stages; end <= count; end++) {
            Division *found = &best[stages * width + (size_t)end];
            for (int begin = 0; begin < end; begin++) {
                const Division *rest = &best[(stages - 1) * width + (size_t)begin];
                int weight = before[end] - before[begin];
                Division next = {MAX(weight, rest->most), MIN(weight, rest->least), begin, true};
                if (rest->exists && (!found->exists || next.most - next.least <= found->most - found->least))
                    *found = next;
            }
        }
    }
    int *bounds = NEW_ARRAY(arena, int, (size_t)pp + 1);
    bounds[pp] = count;
    for (size_t stage = (size_t)pp; stage > 0; stage--)
        bounds[stage - 1] = best[stage * width + (size_t)bounds[stage]].begin;
    return (Stages){pp, 1, bounds};
}

static bool has_match(const Layer *layer, const char *pattern)
{
    FOR_EACH(param, layer->set->params)
        if (pattern_match(pattern, (*param)->name, NULL))
            return true;
    return false;
}

/* For each position, how many before it have a tensor that matches. */
static int *count_before(const List *list, const char *pattern)
{
    int *before = NEW_ARRAY(list->plan->arena, int, (size_t)list->count + 1);
    FOR_EACH(layer, list->pipeline->layers)
        before[layer->position + 1] = has_match(layer, pattern);
    if (list->head != NOWHERE)
        before[list->head + 1] = has_match(list->tied, pattern);
    for (int i = 0; i < list->count; i++)
        before[i + 1] += before[i];
    return before;
}

static Stages default_stages(const List *list)
{
    Plan *plan = list->plan;
    int pp = plan->sizes.pp;
    const char *pattern = object_text(facts_get(&plan->facts, "balanced_on"));
    if (pp > list->count)
        refuse("pp=%d is more than the %d positions in the list of layers of %s", pp, list->count,
               list->label);
    bool is_known =
        pattern && (!*pattern || (!pattern_problem(pattern) &&
                                  (int64_t)list->count * list->count * pp <= MAX_BALANCING_STEPS));
    if (!is_known && pp > 1 && list->pipeline->states)
        refuse(
            "%s: no file records where the job's %d stages begin, and its optimizer state depends on that; "
            "give stages= as the job prints them at its start, or optimizer=drop",
            list->label, pp);

    Stages stages = is_known && *pattern && pp < list->count
                        ? stages_balanced(plan->arena, count_before(list, pattern), list->count, pp)
                        : stages_even(plan->arena, list->count, pp, 1);
    if (pp > 1 && list->pipeline->states)
        plan_notice(plan,
                    "%s: optimizer state is divided as stages=%s; if the job prints other stages, give them",
                    list->label, stages_text(plan->arena, &stages));
    return stages;
}

/* ---- What they hold ---- */

/* The first position that the head can have: it was on the last stage that held the tied module. */
static int earliest_head(const List *list)
{
    const Pipeline *pipeline = list->pipeline;
    int earliest = list->tied->position + 1;
    for (int stage = 1; pipeline->spans && stage < list->plan->model->sizes.pp; stage++) {
        const Span *span = &pipeline->spans[stage];
        if (span->has_tied && span->begin && pipeline->layers.items[span->begin - 1].position >= earliest)
            earliest = pipeline->layers.items[span->begin - 1].position + 1;
    }
    return earliest;
}

/* Any position without a file may be the head, which does not matter if one stage has them all. */
static int stage_of_head(const List *list, const Stages *stages)
{
    if (list->head != NOWHERE)
        return stages_find(stages, list->head);
    const Layer *layer = list->tied;
    const Layer *end = list->pipeline->layers.items + list->pipeline->layers.count;
    int found = NOWHERE;
    for (int position = earliest_head(list); position < list->count; position++) {
        while (layer < end && layer->position < position)
            layer++;
        if (layer < end && layer->position == position)
            continue;
        if (found != NOWHERE && found != stages_find(stages, position) && list->pipeline->states)
            refuse(
                "%s has several positions without a file, and no file records which is the tied head; say in "
                "rules=FILE {\"facts\": {\"head_position\": N}}, or give optimizer=drop",
                list->label);
        found = stages_find(stages, position);
    }
    if (found == NOWHERE && list->pipeline->states)
        refuse("%s has a tied head after its last layer file; count it in stages=", list->label);
    return found == NOWHERE ? stages->pp - 1 : found;
}

Split pipeline_split(Plan *plan, const Pipeline *pipeline)
{
    int pp = plan->sizes.pp;
    if (pp == plan->model->sizes.pp && !plan->view.stage_bounds)
        return (Split){pipeline->spans, pipeline->tied};

    List list = describe_list(plan, pipeline);
    Stages stages = plan->view.stage_bounds ? (Stages){pp, 1, plan->view.stages} : default_stages(&list);
    Span *spans = NEW_ARRAY(plan->arena, Span, (size_t)pp);
    size_t next = 0;
    for (int stage = 0; stage < pp; stage++) {
        spans[stage].begin = next;
        for (; next < pipeline->layers.count; next++) {
            const Layer *layer = &pipeline->layers.items[next];
            if (layer->position >= stages.bounds[stage + 1])
                break;
            spans[stage].has_tied |= list.tied && (layer->is_tied || layer == list.tied);
        }
        spans[stage].end = next;
    }
    if (list.tied && !head_has_file(&list))
        spans[stage_of_head(&list, &stages)].has_tied = true;
    return (Split){spans, list.tied};
}
