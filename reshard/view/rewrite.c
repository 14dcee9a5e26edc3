#include "reshard/view/rewrite.h"

#include "reshard/format/json.h"
#include "reshard/scan/descriptor.h"

static Settings evaluate(Plan *plan, const Assignments *assignments)
{
    Settings settings = {0};
    FOR_EACH(assignment, *assignments) {
        Object *value = facts_evaluate(&plan->facts, assignment->value);
        if (value)
            PUSH(plan->arena, settings, (Setting){assignment->path, value});
    }
    return settings;
}

static bool setting_apply(Arena *arena, const Setting *setting, Object *holder)
{
    bool makes = *setting->path == '+';
    const char *key = setting->path + makes;
    for (const char *dot; holder && (dot = strchr(key, '.')); key = dot + 1) {
        const char *step = arena_copy(arena, key, (size_t)(dot - key));
        if (makes && object_is_mapping(holder) && object_is_none(object_get(holder, step)))
            object_set(arena, holder, step, object_container(arena, OBJECT_DICT));
        holder = object_path(holder, step);
    }
    const Object *old = object_get(holder, key);
    if (old ? object_equal(old, setting->value) : !makes || !object_is_mapping(holder))
        return false;
    object_set(arena, holder, key, setting->value);
    return true;
}

bool settings_apply(Arena *arena, const Settings *settings, Object *root)
{
    bool changed = false;
    FOR_EACH(setting, *settings)
        changed |= setting_apply(arena, setting, root);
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

void plan_rewrites(Plan *plan)
{
    const Checkpoint *checkpoint = plan->checkpoint;
    plan->rewrites = evaluate(plan, &checkpoint->family->rewrites);
    FOR_EACH(config, checkpoint->family->configs) {
        const Neighbour *file = map_get(&checkpoint->folder->neighbours, config->file);
        if (file && file->problem)
            refuse("%s", file->problem);
        if (!file || !file->content)
            continue;
        Settings settings = evaluate(plan, &config->assignments);
        if (file->yaml) {
            plan_rewrite_yaml(plan, file, &settings);
            continue;
        }
        Object *json = object_clone(plan->arena, file->content, NULL);
        if (settings_apply(plan->arena, &settings, json))
            plan_add_json(plan, config->file, json, config->file);
    }
}

void plan_twin_descriptors(Plan *plan)
{
    const Descriptor *descriptor = plan->checkpoint->descriptor;
    const Object *rewritten = NULL;
    FOR_EACH(file, plan->files)
        if (descriptor && !strcmp(file->path, descriptor->file))
            rewritten = file->subject;
    if (!rewritten)
        return;
    FOR_EACH(twin, descriptor->twins)
        plan_add_json(plan, (*twin)->file,
                      descriptor_rewrite_twin(plan->arena, *twin, rewritten, plan->sizes.mp), (*twin)->file);
}
