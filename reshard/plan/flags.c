#include "reshard/plan/flags.h"

#include "reshard/format/text/json.h"
#include "reshard/pass/pass.h"

static void add_flag(Arena *arena, Buffer *line, const char *flag, const Object *value)
{
    if (!value || (value->kind == OBJECT_BOOL && !value->integer))
        return;
    buffer_printf(arena, line, " %s", flag);
    if (value->kind == OBJECT_BOOL)
        return;
    const char *text =
        value->kind == OBJECT_FLOAT ? json_write_compact(arena, value) : value_text(arena, value);
    buffer_printf(arena, line, strpbrk(text, "[|* ") ? " '%s'" : " %s", text);
}

void plan_tell_flags(Plan *plan)
{
    Arena *arena = plan->arena;
    const Model *model = plan->model;
    if (!model->family->flags.count || !object_get(object_get(model->evidence.root, "args"), "hidden_size"))
        return;
    facts_give(&plan->facts, "$resumes", object_bool(arena, plan->moves_state));
    Buffer line = {0};
    FOR_EACH(flag, model->family->flags)
        add_flag(arena, &line, flag->path, facts_evaluate(&plan->facts, flag->value));
    PUSH(arena, plan->notices,
         arena_printf(arena, "%s: a job loads it with%s", model->label, line.count ? line.items : ""));
    Arena *scratch = arena_child(arena);
    const char *further = *plan->view.as ? NULL : pass_unknown_settings(scratch, model);
    if (further)
        plan_notice(plan, "%s: the job also needs its own flags for %s", model->label, further);
    arena_clear(scratch);
}
