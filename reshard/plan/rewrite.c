#include "reshard/plan/rewrite.h"

#include "reshard/format/text/json.h"

static Fields evaluate(Plan *plan, const Assignments *assignments)
{
    Fields fields = {0};
    FOR_EACH(assignment, *assignments) {
        Object *value = facts_evaluate(&plan->facts, assignment->value);
        if (value)
            PUSH(plan->arena, fields, (Field){assignment->path, value});
    }
    return fields;
}

static bool field_apply(Arena *arena, const Field *field, Object *holder)
{
    bool makes = *field->path == '+';
    const char *key = field->path + makes;
    for (const char *dot; holder && (dot = strchr(key, '.')); key = dot + 1) {
        const char *step = arena_copy(arena, key, (size_t)(dot - key));
        if (makes && object_is_mapping(holder) && object_is_none(object_get(holder, step)))
            object_add(arena, holder, step, OBJECT_DICT);
        holder = object_path(holder, step);
    }
    const Object *old = object_get(holder, key);
    if (old ? object_equal(old, field->value) : !makes || !object_is_mapping(holder))
        return false;
    object_set(arena, holder, key, field->value);
    return true;
}

bool fields_apply(Arena *arena, const Fields *fields, Object *root)
{
    bool changed = false;
    FOR_EACH(field, *fields)
        changed |= field_apply(arena, field, root);
    return changed;
}

static const Recipe *build_json(Arena *arena, const VirtualFile *file)
{
    const char *text = json_write(arena, file->subject);
    return recipe_literal(arena, text, strlen(text));
}

void plan_add_json(Plan *plan, const char *path, const Object *json, const char *origin)
{
    plan_add(plan, (VirtualFile){.path = path, .build = build_json, .subject = json, .origin = origin});
}

VirtualFile *plan_find(const Plan *plan, const char *path)
{
    FOR_EACH(file, plan->files)
        if (!strcmp(file->path, path))
            return file;
    return NULL;
}

void plan_amend_json(Plan *plan, const char *path, const char *key, Object *value)
{
    VirtualFile *planned = plan_find(plan, path);
    const Neighbour *file = map_get(plan->model->evidence.neighbours, path);
    Object *json = object_clone(plan->arena, planned ? planned->subject : file->content, NULL);
    object_set(plan->arena, json, key, value);
    if (planned)
        planned->subject = json;
    else
        plan_add_json(plan, path, json, file->source ? path : NULL);
}

void plan_rewrites(Plan *plan)
{
    const Model *model = plan->model;
    plan->rewrites = evaluate(plan, &model->family->rewrites);
    FOR_EACH(config, model->family->configs) {
        const Neighbour *file = map_get(model->evidence.neighbours, config->file);
        neighbour_check(file);
        if (!file || !file->content)
            continue;
        Fields fields = evaluate(plan, &config->assignments);
        if (file->yaml) {
            plan_rewrite_yaml(plan, file, &fields);
            continue;
        }
        Object *json = object_clone(plan->arena, file->content, NULL);
        if (fields_apply(plan->arena, &fields, json) || file->is_replaced)
            plan_add_json(plan, config->file, json, config->file);
    }
}
