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

Outdated plan_outdated(Arena *arena, const Plan *plan)
{
    if (!*plan->view.as)
        return (Outdated){0};
    const TargetFiles *target = &plan->model->family->target;
    Outdated outdated = {.patterns = strings_copy(arena, &target->stale)};
    if (has_supplied_tokenizer(plan))
        outdated.names = strings_copy(arena, &target->tokenizer);
    if (plan->view.merged_lora)
        PUSH(arena, outdated.patterns, "adapter_*");
    if (plan->model->description && plan->model->description->has_tokenizer)
        FOR_EACH(pattern, tokenizer_files)
            PUSH(arena, outdated.patterns, *pattern);
    return outdated;
}

bool outdated_includes(const Outdated *outdated, const char *name)
{
    return strings_contain(&outdated->names, name) || pattern_match_any(&outdated->patterns, name, NULL);
}
