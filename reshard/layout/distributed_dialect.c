/* torch_dist names a tensor alike whichever layers saved it. A rank's own file has the names of the layers
 * that will load it: Transformer Engine's, with its experts grouped or not, or Megatron's local ones. */
#include "reshard/family/pattern.h"
#include "reshard/layout/distributed.h"
#include "reshard/layout/megatron.h"

static const struct {
    const char *fused;
    const char *unfused;
} norms[] = {
    {"*.self_attention.linear_qkv.layer_norm_*", "*.input_layernorm.*"},
    {"*.mlp.linear_fc1.layer_norm_*", "*.pre_mlp_layernorm.*"},
};

const char *distributed_unfused_name(Arena *arena, const char *name)
{
    Match match;
    for (size_t i = 0; i < COUNT_OF(norms); i++)
        if (pattern_match(norms[i].fused, name, &match))
            return pattern_fill(arena, norms[i].unfused, &match);
    return NULL;
}

/* Each of the next two returns NULL for an entry that those layers do not have. */

static const char *local_name(Arena *arena, const char *name)
{
    if (pattern_match("*(_layernorm|core_attention)._extra_state", name, NULL))
        return NULL;
    const char *unfused = distributed_unfused_name(arena, name);
    return unfused ? unfused : name;
}

/* Without delayed FP8 scales, the first expert's extra state stands for the group's. */
static const char *grouped_name(Arena *arena, const char *name)
{
    Match match;
    if (!pattern_match("*.experts.local_experts.{expert}.*", name, &match))
        return name;
    if (!pattern_match("*._extra_state", name, NULL))
        return pattern_fill(arena, "*.experts.*{expert}", &match);
    return match_number(&match, "expert") ? NULL : pattern_fill(arena, "*.experts.*", &match);
}

static bool is_local(const Plan *plan, const Object *args)
{
    const char *dialect = *plan->view.dialect ? plan->view.dialect : NULL;
    if (dialect && strcmp(dialect, "te") != 0 && strcmp(dialect, "local") != 0)
        refuse("%s has no dialect=%s; it has: te local", plan->checkpoint->folder->label, dialect);
    dialect = dialect ? dialect : object_text(object_get(args, "transformer_impl"));
    return dialect && !strcmp(dialect, "local");
}

/* The params keep their indexes, so the plan's cuts still apply. */
static void rename_params(Plan *plan, const char *(*rename)(Arena *, const char *))
{
    Arena *arena = plan->arena;
    Checkpoint *renamed = arena_copy(arena, plan->checkpoint, sizeof *renamed);
    renamed->model = (Model){0};
    FOR_EACH(original, plan->checkpoint->model.params) {
        Param *param = arena_copy(arena, *original, sizeof *param);
        param->key = param->name = rename(arena, param->name);
        if (!param->name)
            continue;
        PUSH(arena, renamed->model.params, param);
        map_set(arena, &renamed->model.by_name, param->name, param);
    }
    plan->checkpoint = renamed;
}

void distributed_place_megatron(Plan *plan)
{
    const Object *args = object_get(plan->checkpoint->evidence.document, "args");
    if (is_local(plan, args)) {
        rename_params(plan, local_name);
    } else if (value_is_true(object_get(args, "moe_grouped_gemm"))) {
        const char *recipe = object_text(object_get(args, "fp8_recipe"));
        if (value_is_true(object_get(args, "fp8")) && (!recipe || !strcmp(recipe, "delayed")))
            refuse("%s: the FP8 scales of its experts cannot be packed into one _extra_state a group; give "
                   "dialect=local to keep the experts apart",
                   plan->checkpoint->folder->label);
        rename_params(plan, grouped_name);
    }
    megatron_place(plan, "");
}
