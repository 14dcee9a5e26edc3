/* The optimizer's files. FSDP2's moments are DTensors, so they can be cut without knowing whose they are.
 * Only a comparison needs them on their params. */
#include "reshard/base/pattern.h"
#include "reshard/layout/fsdp/files.h"

/* ---- Whether the state can be cut ---- */

typedef struct {
    Arena *arena;
    const RankFiles *files;
    Verdict *verdict;
} Judging;

static bool note_vector(void *found, Object *object, const char *path)
{
    (void)path;
    const Tensor *tensor = object_as_tensor(object);
    *(bool *)found |= tensor ? tensor->shape->axes > 0 : object_is_exotic_tensor(object);
    return !*(bool *)found;
}

static void judge_leaf(const Judging *judging, Arena *scratch, const Leaf *leaf)
{
    const char *file = source_name(judging->files->sources[0]);
    const char *dot = strrchr(leaf->name, '.');
    StateValue value = {dot ? dot + 1 : leaf->name, FORM_SCALAR, NULL, leaf->name, file};
    bool has_vector = false;
    if (object_is_dtensor(leaf->stored)) {
        value.form = FORM_SHAPED;
        value.dtype = dtensor_read(scratch, leaf->stored, leaf->name, file).piece->dtype;
    } else {
        object_walk(scratch, leaf->stored, note_vector, &has_vector);
    }
    if (has_vector)
        refuse("%s of %s is no DTensor but flat state with no names or shapes, as FSDP1 saves it", leaf->name,
               file);
    if (pattern_match("state.*", leaf->name, NULL))
        verdict_add(judging->arena, judging->verdict, &value);
}

static void judge(void *argument)
{
    const Judging *judging = argument;
    Arena *scratch = arena_child(judging->arena);
    FOR_EACH(leaf, judging->files->leaves)
        judge_leaf(judging, scratch, leaf);
    arena_clear(scratch);
}

/* ---- Whose it is ---- */

/* State is numbered through the groups. So the numbers follow model.parameters(), which is the weights but
 * for buffers and second names, only if one group has all of those. Else the list is empty. */
static Params list_by_number(Arena *arena, const Model *model, const FsdpFiles *saved)
{
    Params params = {0};
    FOR_EACH(leaf, saved->files[FILES_MODEL].leaves)
        if (!leaf->tied && object_is_dtensor(leaf->stored))
            PUSH(arena, params, map_get(&model->by_name, leaf->name));
    const Object *groups = object_get(saved->files[FILES_OPTIMIZER].graph.root, "param_groups");
    const Object *members = object_get(object_at(groups, 0), "params");
    bool has_all =
        !object_at(groups, 1) && object_is_sequence(members) && members->items.count == params.count;
    return has_all ? params : (Params){0};
}

/* `name` is "state.PARAM.KEY", where PARAM is a number or a name. NULL if it names no param. */
static const Param *owner_of(const Model *model, const Params *by_number, const char *name)
{
    Match match;
    if (pattern_match("state.{number}.*", name, &match) && !strchr(match.captures[1].text, '.') &&
        by_number->count) {
        uint64_t number = (uint64_t)match_number(&match, "number");
        return number < by_number->count ? by_number->items[number] : NULL;
    }
    if (!pattern_match("state.*.*", name, &match))
        return NULL;
    const char *start = match.captures[0].text;
    return map_find(&model->by_name, start, (size_t)(strrchr(name, '.') - start));
}

static bool attach_state(Arena *arena, const Model *model, const FsdpFiles *saved)
{
    Params by_number = list_by_number(arena, model, saved);
    FOR_EACH(leaf, saved->files[FILES_OPTIMIZER].leaves) {
        if (!object_is_dtensor(leaf->stored))
            continue;
        const Param *param = owner_of(model, &by_number, leaf->name);
        if (!param || !param->value.whole || !shape_equal(&param->value.whole->shape, &leaf->whole->shape))
            return false;
        Object *key = object_string(arena, strrchr(leaf->name, '.') + 1);
        param_add_state(arena, param, (State){.key = key, .value = {leaf->whole, &leaf->whole}});
    }
    return true;
}

void fsdp_read_optimizer(Checkpoint *checkpoint, FsdpFiles *saved)
{
    Arena *arena = checkpoint->folder->arena;
    Model *model = &checkpoint->model;
    RankFiles *files = &saved->files[FILES_OPTIMIZER];
    fsdp_list(arena, files);
    const char *refusal = refusal_of(arena, judge, &(Judging){arena, files, &saved->verdict});
    if (refusal)
        saved->verdict.refusal = refusal;
    model->optimizer_problem = saved->verdict.refusal;
    if (model->optimizer_problem)
        return;

    fsdp_join(arena, files, model->options->replicas);
    if (!attach_state(arena, model, saved))
        model->optimizer_problem = arena_printf(arena,
                                                "%s has state that cannot be matched with parameters, since "
                                                "it neither names them nor has one group of all of them",
                                                source_name(files->sources[0]));
}
