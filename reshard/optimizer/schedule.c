/* torch's schedulers keep lists with one item for each of the optimizer's groups, and a stage of a view may
 * have other groups than the stage that its scheduler is copied from. */
#include "reshard/base/pattern.h"
#include "reshard/optimizer/state.h"

static const char SCHEDULER[] = "lr_scheduler";
static const char LISTS_BY_GROUP[] = "*(_lrs|_last_lr|lr_lambdas|_momentums)";

typedef struct {
    Arena *arena;
    const StagePlan *stage;
} Regrouper;

/* NULL unless the stage's scheduler has one item a group at that path. */
static const Object *list_by_group(const StageState *stage, const char *path)
{
    const Object *list = object_path(object_get(model_file_of(stage), SCHEDULER), path);
    return object_is_sequence(list) && list->items.count == stage->groups.count ? list : NULL;
}

static bool regroup_list(void *context, Object *object, const char *path)
{
    const Regrouper *regrouper = context;
    if (!object_is_sequence(object) || !pattern_match(LISTS_BY_GROUP, path, NULL))
        return true;
    Objects items = {0};
    FOR_EACH(group, regrouper->stage->groups) {
        const Object *list = group->shared ? list_by_group(group->shared->stage, path) : NULL;
        if (!list)
            return false;
        PUSH(regrouper->arena, items,
             object_clone(regrouper->arena, list->items.items[group->shared->index], NULL));
    }
    object->items = items;
    return false;
}

void schedule_regroup(Arena *arena, const StagePlan *stage, Object *root)
{
    const Object *scheduler = object_get(root, SCHEDULER);
    if (object_is_container(scheduler) && stage->groups.count)
        object_walk(arena, scheduler, regroup_list, &(Regrouper){arena, stage});
}
