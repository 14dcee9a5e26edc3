#include "reshard/plan/target_files.h"

#include "reshard/base/path.h"
#include "reshard/model/description.h"
#include "reshard/model/supplied.h"
#include "reshard/plan/rewrite.h"

static const Recipe *build_tracker(Arena *arena, const VirtualFile *file)
{
    return recipe_literal(arena, file->subject, strlen(file->subject));
}

static const Recipe *build_copy(Arena *arena, const VirtualFile *file)
{
    return recipe_source(arena, ((const Neighbour *)file->subject)->source);
}

/* Whether the view takes its tokenizer from the folder that config= names. */
static bool has_supplied_tokenizer(const Plan *plan)
{
    const Supplied *supplied = plan->source->evidence.supplied;
    return supplied && supplied->tokenizer.count && plan->model->family->target.tokenizer.count;
}

static void add_copies(Plan *plan, const Strings *paths)
{
    FOR_EACH(path, *paths) {
        Neighbour *file = map_get(plan->source->evidence.neighbours, *path);
        plan_add(plan, (VirtualFile){
                           .path = path_base(*path), .build = build_copy, .subject = file, .origin = *path});
    }
}

void plan_add_target_files(Plan *plan)
{
    const TargetFiles *target = &plan->model->family->target;
    const char *tag = plan->tag ? plan->tag : target->tag;
    if (tag)
        FOR_EACH(file, plan->files)
            file->path = path_join(plan->arena, tag, file->path);
    if (target->tracker)
        plan_add(plan, (VirtualFile){.path = target->tracker,
                                     .build = build_tracker,
                                     .subject = plan->tracked ? plan->tracked : tag,
                                     .is_tracker = true});
    FOR_EACH(config, target->files) {
        const Neighbour *file = map_get(plan->model->evidence.neighbours, config->file);
        if (!plan_find(plan, config->file))
            plan_add_json(plan, config->file, file->content, NULL);
    }
    if (plan->model->description)
        add_copies(plan, &plan->model->description->companions);
    else if (has_supplied_tokenizer(plan))
        add_copies(plan, &plan->source->evidence.supplied->tokenizer);
}

bool plan_outdates(const Plan *plan, const char *name)
{
    const TargetFiles *target = &plan->model->family->target;
    return pattern_match_any(&target->stale, name, NULL) ||
           (plan->view.merged_lora && pattern_match("adapter_*", name, NULL)) ||
           (plan->model->description && description_outdates(plan->model->description, name)) ||
           (has_supplied_tokenizer(plan) && strings_contain(&target->tokenizer, name));
}
