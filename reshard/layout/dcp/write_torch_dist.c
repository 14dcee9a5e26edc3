/* Writing Megatron's torch_dist format; torch_dist.c shows its names.
 *
 * Whether a job stacks its layers depends on how its --moe-layer-freq is spelled. So layers that are alike
 * are listed both stacked and numbered, if they have experts.
 */
#include "reshard/layout/dcp/archives.h"
#include "reshard/layout/dcp/common.h"
#include "reshard/layout/dcp/distributed.h"
#include "reshard/layout/megatron/megatron.h"
#include "reshard/model/join.h"
#include "reshard/pass/rename.h"
#include "reshard/plan/assign.h"
#include "reshard/plan/taken.h"

typedef struct {
    Plan *plan;
    const Family *family;
    Arena *scratch;
    Archives *archives;
    bool stacks_layers, numbers_layers;
} Writing;

/* The key of each param, with its numbers still in it; NULL for one that is left out. */
static const char **find_keys(Arena *arena, Plan *plan)
{
    const Model *model = plan->model;
    const char **keys = NEW_ARRAY(arena, const char *, model->params.count);
    FOR_EACH(entry, model->params) {
        const Param *param = *entry;
        bool is_blank = param->value.whole ? !shape_elements(&param->value.whole->shape)
                                           : object_is_none(param->stored[0]);
        const char *key =
            is_blank ? NULL
                     : names_rename(arena, &model->family->torch_dist.keys, &plan->facts, model, param);
        keys[param->index] =
            key ? name_translate(arena, &model->family->torch_dist.modules, key, false) : NULL;
    }
    return keys;
}

static bool is_object(const Param *param)
{
    return !param->value.whole || param->cut->copies == COPIES_OWN;
}

/* Whether every layer has tensors of the same names, types and shapes. */
static bool layers_are_alike(Arena *arena, const Model *model, const char *const *keys)
{
    const Strings *layers = &model->family->layers;
    Map examples = {0}; /* by the key in layer 0 */
    size_t count = 0;
    FOR_EACH(entry, model->params) {
        const Param *param = *entry;
        Match match;
        if (!keys[param->index] || is_object(param) || !pattern_match_any(layers, keys[param->index], &match))
            continue;
        const char *key = match_renumber(arena, &match, "layer", 0);
        if (!map_get(&examples, key))
            map_set(arena, &examples, key, (void *)param->value.whole);
        if (match_number(&match, "layer") < 0 || !logical_alike(map_get(&examples, key), param->value.whole))
            return false;
        count++;
    }
    return count == examples.count * (size_t)model_count_numbered(model, layers, "layer");
}

/* ---- Entries ---- */

/* The first of the family's stacks is that of layers. */
static EntryName entry_name(const Writing *writing, const char *prefix, const char *key, bool stacks_layers)
{
    const NameMap *stacks = &writing->family->torch_dist.stacks;
    EntryName entry = {0};
    for (size_t level = !stacks_layers; level < stacks->count; level++) {
        int64_t index = name_stack(writing->scratch, &stacks->items[level], &key);
        if (index >= 0 && entry.axes == MAX_STACKS)
            refuse("%s: %s lies in too many stacks for format=torch_dist", writing->plan->model->label, key);
        if (index >= 0)
            entry.index[entry.axes++] = index;
    }
    entry.name = arena_printf(writing->scratch, "%s%s", prefix, key);
    return entry;
}

/* A job asks for the halves of a gated MLP one by one, and would read a chunk that held both twice. */
static int64_t count_halves(const Param *param)
{
    const Cut *cut = param->cut;
    return !cut->axis && cut->section_count == 2 && cut->sections[0] == cut->sections[1] ? 2 : 1;
}

/* A tensor of this param's, or else an object. */
static void add_value(const Writing *writing, const char *prefix, const char *key, const Param *param,
                      const Logical *tensor, Object *object)
{
    bool is_stacked = writing->stacks_layers && pattern_match_any(&writing->family->layers, key, NULL);
    EntryName name = entry_name(writing, prefix, key, is_stacked);
    EntryName numbered = entry_name(writing, prefix, key, false);
    const EntryName *alias = is_stacked && writing->numbers_layers ? &numbered : NULL;
    if (tensor)
        archives_add_tensor(writing->archives, &name, alias, tensor, count_halves(param));
    else
        archives_add_object(writing->archives, &name, alias, object);
    arena_clear(writing->scratch);
}

/* Transformer Engine's layers ask for their state even if they have none, and the local ones ignore it. */
static void add_objects(const Writing *writing, Arena *arena, const char *const *keys)
{
    Plan *plan = writing->plan;
    Map listed = {0};
    FOR_EACH(entry, plan->model->params) {
        const Param *param = *entry;
        const char *key = keys[param->index];
        if (!key || !is_object(param))
            continue;
        map_set(arena, &listed, key, &listed);
        add_value(writing, "", key, NULL, NULL,
                  param->stored ? param->stored[0] : logical_object(plan->arena, param->value.whole));
    }
    Object *blank = logical_object(plan->arena, logical_zeros(plan->arena, UINT8, &(Shape){.axes = 1}));
    for (size_t i = 0; i < plan->model->params.count; i++) {
        const char *key =
            keys[i] ? name_translate(arena, &writing->family->torch_dist.objects, keys[i], true) : NULL;
        if (key != keys[i] && !map_get(&listed, key))
            add_value(writing, "", key, NULL, NULL, blank);
    }
}

static void add_state(const Writing *writing, const Param *param, const char *key, const CommonPlan *common)
{
    Plan *plan = writing->plan;
    FOR_EACH(state, param->state) {
        const char *kind = state->key               ? value_text(writing->scratch, state->key)
                           : common->is_distributed ? "param"
                                                    : "fp32_param";
        add_value(writing, arena_printf(writing->scratch, "optimizer.state.%s.", kind), key, param,
                  plan_whole(plan->arena, plan, param, state), NULL);
    }
}

/* ---- The files ---- */

static void check_expressible(Plan *plan)
{
    const Model *model = plan->model;
    if (!model->family->torch_dist.stacks.count)
        refuse("%s: format=torch_dist needs the names of Megatron Core, which the family %s lacks; give "
               "as=megatron too",
               model->label, model->family->name);
    if (plan->view.quant)
        refuse("%s: format=torch_dist cannot express quant=; leave one of them out", model->label);
    if (model->sizes.mp > 1 || model->sizes.ep > 1)
        model_require_cuts(plan->arena, model);
    /* The files load at any sizes, but the view's go into `args` and the flags, so they must be valid. */
    megatron_stages(plan);
    plan_local_experts(plan);
}

static void add_torch_dist_files(Plan *plan)
{
    const Model *model = plan->model;
    check_expressible(plan);
    option_take(plan, KEY_MP);
    CommonPlan common = common_plan(plan);
    Arena *of_keys = arena_child(plan->arena);
    const char **keys = find_keys(of_keys, plan);
    Writing writing = {plan,
                       model->family,
                       arena_child(of_keys),
                       archives_begin(plan),
                       layers_are_alike(of_keys, model, keys),
                       value_is_true(facts_get(&plan->facts, "$may_number_layers"))};
    common.numbers_layers = !writing.stacks_layers;

    add_objects(&writing, of_keys, keys);
    FOR_EACH(param, model->params)
        if (keys[(*param)->index] && !is_object(*param))
            add_value(&writing, "", keys[(*param)->index], *param,
                      plan_whole(plan->arena, plan, *param, NULL), NULL);
    FOR_EACH(param, model->params)
        if (common.optimizer && keys[(*param)->index] && !is_object(*param))
            add_state(&writing, *param, keys[(*param)->index], &common);
    arena_clear(of_keys);
    archives_finish(writing.archives);
    common_add_files(plan, common);
    run_config_add(plan, common.optimizer != NULL);
}

const Writer torch_dist_writer = {"torch_dist", add_torch_dist_files, .codecs = CODEC_FOR_SHARDS,
                                  .format = VIEW_TORCH_DIST, .joins = true};
