/* run_config.yaml, where Megatron-Bridge keeps a model's settings in place of `args`. Under `model` they are
 * all in one mapping, or most are in its `transformer`. Megatron-LM writes the file beside its `args`, and
 * what it says of saving wins over them.
 */
#include "reshard/format/text/yaml.h"
#include "reshard/layout/dcp/distributed.h"
#include "reshard/store/neighbour.h"

/* Rules open "run_config.yaml" only to test that it exists; "./" makes this a neighbour of its own. */
static const char PATH[] = "./run_config.yaml";

static void copy_settings(Arena *arena, Object *args, const Object *mapping)
{
    if (!object_is_mapping(mapping))
        return;
    FOR_EACH(member, mapping->members) {
        const char *key = object_text(member->key);
        if (key && strcmp(key, "transformer") != 0 && (*key != '_' || !object_get(args, key)))
            object_put(arena, args, member->key, member->value);
    }
}

void run_config_read(Distributed *saved, const Family *family, const Object *common)
{
    Arena *arena = saved->arena;
    const Neighbour *file = neighbour_open(saved->checkpoint->folder, PATH, NEIGHBOUR_YAML);
    if (!file->exists || !object_is_none(object_get(common, "args")))
        return;
    neighbour_check(file);
    const Object *model = object_get(file->content, "model");
    if (!object_is_mapping(model))
        refuse("%s describes no `model`; restore that file", source_name(file->source));
    Object *args = object_container(arena, OBJECT_DICT);
    copy_settings(arena, args, model);
    copy_settings(arena, args, object_get(model, "transformer"));

    Object *root = object_container(arena, OBJECT_DICT);
    object_set(arena, root, "args", args);
    Facts facts = {.arena = arena, .definitions = &family->facts, .evidence = &(Evidence){.root = root}};
    assignments_make(&facts, &family->torch_dist.args, args);
    saved->checkpoint->model.args = args;
}

static const Recipe *build_config(Arena *arena, const VirtualFile *file)
{
    const char *text = yaml_write(arena, file->subject);
    return recipe_literal(arena, text, strlen(text));
}

static void rewrite_settings(Plan *plan, Object *settings)
{
    FOR_EACH(rewrite, plan->model->family->torch_dist.config_rewrites)
        if (object_path(settings, rewrite->path) && facts_evaluate(&plan->facts, rewrite->value))
            assignments_make(&plan->facts, &(Assignments){.items = rewrite, .count = 1}, settings);
}

void run_config_add(Plan *plan, bool has_optimizer)
{
    Arena *arena = plan->arena;
    const Neighbour *saved = map_get(plan->model->evidence.neighbours, PATH);
    Object *config = object_container(arena, OBJECT_DICT);
    if (saved && object_is_mapping(saved->content))
        config = object_clone(arena, saved->content, NULL);
    else if (*plan->view.as)
        assignments_make(&plan->facts, &plan->model->family->torch_dist.run_config, config);
    if (object_is_none(object_path(config, "model._target_")))
        return;
    rewrite_settings(plan, object_get(config, "model"));
    rewrite_settings(plan, object_path(config, "model.transformer"));
    Object *saving = object_get(config, "checkpoint");
    if (!object_is_mapping(saving))
        saving = object_add(arena, config, "checkpoint", OBJECT_DICT);
    object_set(arena, saving, "save_optim", object_bool(arena, has_optimizer));
    object_set(arena, saving, "save_rng", object_bool(arena, false));
    plan_add(plan, (VirtualFile){.path = path_base(PATH),
                                 .build = build_config,
                                 .subject = config,
                                 .origin = saved ? PATH : NULL});
}
