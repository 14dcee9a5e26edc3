#include "reshard/layout/autotp/autotp.h"

#include "reshard/model/description.h"
#include "reshard/model/wrappers.h"
#include "reshard/plan/uneven.h"

#define INFO "universal_checkpoint_info"
#define WIDTHS "sub_param_shard_widths"
static const char UNSUPPORTED[] = "autotp_unsupported_parameter_patterns";

/* Megatron-DeepSpeed and older versions of AutoTP use the same key for lists that are not complete. */
static const Object *find_info(const Object *root)
{
    const Object *info = object_get(root, INFO);
    return object_is_mapping(object_get(info, UNSUPPORTED)) ? info : NULL;
}

static Map params_by_bare_name(Arena *arena, const Model *model)
{
    Map by_name = {0};
    FOR_EACH(param, model->params)
        if ((*param)->value.pieces)
            map_set(arena, &by_name, name_unwrapped(arena, (*param)->name), *param);
    return by_name;
}

/* NULL if the model has no such tensor, as when frozen ones were left out. */
static Param *param_spelled(Arena *arena, const Map *by_name, const Object *pattern, const char *file)
{
    const char *text = object_text(pattern);
    if (!text || !pattern_match("^*$", text, NULL))
        refuse("%s: " INFO " lists something other than a parameter's name; restore the file", file);
    char *name = arena_strdup(arena, text);
    size_t size = 0;
    for (text++; text[1]; text++) {
        text += *text == '\\' && text[2];
        name[size++] = *text;
    }
    name[size] = '\0';
    return map_get(by_name, name_unwrapped(arena, name));
}

/* ---- Reading ---- */

typedef struct {
    Arena *arena, *scratch;
    const Object *root, *info;
    const char *file;
    Map by_name;
} Statement;

static Param *listed_param(const Statement *statement, const Object *pattern)
{
    return param_spelled(statement->scratch, &statement->by_name, pattern, statement->file);
}

static bool has_axis(const Param *param, int64_t axis)
{
    for (int rank = 0; rank < param->ranks; rank++)
        if (axis < 0 || axis >= param->value.pieces[rank]->shape.axes)
            return false;
    return true;
}

static const Cut *plain_cut(Arena *arena, const Param *param, int64_t axis)
{
    if (!has_axis(param, axis))
        return &cut_unknown;
    int64_t *widths = NEW_ARRAY(arena, int64_t, (size_t)param->ranks);
    for (int rank = 0; rank < param->ranks; rank++)
        widths[rank] = param->value.pieces[rank]->shape.size[axis];
    return cut_listed(arena, axis, widths, 1, param->ranks);
}

/* `table` has a list of widths for each section. Unless they add up to the pieces, the cut is unknown. */
static const Cut *fused_cut(Arena *arena, const Param *param, const Object *entry, const Object *table)
{
    int64_t axis;
    const Object *shape = object_get(entry, "shape");
    if (!object_integer(object_get(entry, "partition_dim"), &axis) || !has_axis(param, axis) ||
        !object_is_sequence(shape) || (int64_t)shape->items.count != param->value.pieces[0]->shape.axes ||
        !object_is_sequence(table) || !table->items.count || table->items.count > MAX_SECTIONS)
        return &cut_unknown;
    int64_t sections = (int64_t)table->items.count;
    int64_t *widths = NEW_ARRAY(arena, int64_t, (size_t)(sections * param->ranks));
    for (int rank = 0; rank < param->ranks; rank++) {
        int64_t left = param->value.pieces[rank]->shape.size[axis];
        for (int64_t i = 0; i < sections; i++) {
            int64_t *width = &widths[i * param->ranks + rank];
            if (!object_integer(object_at(object_at(table, i), rank), width) || *width < 0 || *width > left)
                return &cut_unknown;
            left -= *width;
        }
        if (left)
            return &cut_unknown;
    }
    return cut_listed(arena, axis, widths, sections, param->ranks);
}

static void state_list(const Statement *statement, const char *key, int64_t axis)
{
    const Object *patterns = object_get(statement->info, key);
    for (int64_t i = 0; object_at(patterns, i); i++) {
        Param *param = listed_param(statement, object_at(patterns, i));
        if (param)
            param->stated = axis == NOT_CUT ? &cut_replicated : plain_cut(statement->arena, param, axis);
    }
}

static void state_fused(const Statement *statement)
{
    const Object *entries = object_get(statement->info, "parameter_with_sub_params");
    for (int64_t i = 0; object_at(entries, i); i++) {
        const Object *entry = object_at(entries, i);
        const Object *pattern = object_path(entry, "patterns.0");
        Param *param = listed_param(statement, pattern);
        if (param)
            param->stated = fused_cut(statement->arena, param, entry,
                                      object_find(object_get(statement->info, WIDTHS), pattern));
    }
}

static void state_unsupported(const Statement *statement)
{
    FOR_EACH(member, object_get(statement->info, UNSUPPORTED)->members) {
        Param *param = listed_param(statement, member->key);
        if (param)
            param->stated = &cut_unknown;
    }
}

static Param *named_param(const Statement *statement, const Object *name)
{
    const char *text = object_text(name);
    return text ? map_get(&statement->by_name, name_unwrapped(statement->scratch, text)) : NULL;
}

static void state_buffers(const Statement *statement)
{
    const Object *names = object_get(statement->root, "buffer_names");
    for (int64_t i = 0; object_at(names, i); i++) {
        Param *param = named_param(statement, object_at(names, i));
        if (param && !param->stated)
            param->stated = &cut_replicated;
    }
}

/* An alias is in no list. It comes after its owner. */
static const Cut *unlisted_cut(const Statement *statement, const Param *param)
{
    const Object *shared = object_get(object_get(statement->root, "shared_params"), param->name);
    const Param *owner = param->tied ? param->tied : named_param(statement, shared);
    if (owner && owner->stated && owner->stated->widths && !param->tied)
        return &cut_unknown;
    if (owner || shared)
        return owner && owner->stated ? owner->stated : &cut_unknown;
    int64_t axes = param->value.pieces[0]->shape.axes;
    bool is_linear = axes <= 2 && pattern_match(axes == 2 ? "*.weight" : "*.bias", param->name, NULL);
    return is_linear ? plain_cut(statement->arena, param, 0) : &cut_unknown;
}

static void give_heads(Checkpoint *checkpoint)
{
    const Neighbour *file = description_config(checkpoint->folder);
    const Object *config = file ? file->content : NULL;
    config = object_get(config, "text_config") ? object_get(config, "text_config") : config;
    const Object *keys = facts_get(&checkpoint->facts, "$head_count_keys");
    for (int64_t i = 0, count; object_text(object_at(keys, i)); i++) {
        Object *heads = object_get(config, object_text(object_at(keys, i)));
        if (object_integer(heads, &count) && count > 0) {
            object_set(checkpoint->folder->arena, checkpoint->model.given, CUT_HEADS, heads);
            return;
        }
    }
}

void autotp_read(Checkpoint *checkpoint, const ShardSet *set)
{
    Arena *arena = checkpoint->folder->arena;
    const Object *root = set->shards[0].graph.root;
    if (!find_info(root))
        return;
    Statement statement = {arena, arena_child(arena), root, find_info(root), set->names[0], {0}};
    statement.by_name = params_by_bare_name(statement.scratch, &checkpoint->model);
    state_list(&statement, "tp_replicated_parameter_patterns", NOT_CUT);
    state_list(&statement, "parameter_with_row_parallelism_patterns", 1);
    state_fused(&statement);
    state_unsupported(&statement);
    state_buffers(&statement);
    FOR_EACH(param, set->params)
        if ((*param)->value.pieces && !(*param)->stated)
            (*param)->stated = unlisted_cut(&statement, *param);
    arena_clear(statement.scratch);
    give_heads(checkpoint);
}

/* ---- Writing ---- */

static Object *list_widths(Arena *arena, const Cut *cut)
{
    Object *table = object_container(arena, OBJECT_LIST);
    for (int64_t i = 0; i < cut->section_count; i++) {
        Object *widths = object_container(arena, OBJECT_LIST);
        for (int rank = 0; rank < cut->ranks; rank++)
            object_append(arena, widths, object_int(arena, cut->widths[i * cut->ranks + rank]));
        object_append(arena, table, widths);
    }
    return table;
}

/* All else in the statement holds at any size. */
void autotp_plan(Plan *plan)
{
    Arena *arena = plan->arena;
    const Model *model = plan->model;
    const Object *stored = object_get(find_info(model->evidence.root), WIDTHS);
    if (!object_is_mapping(stored))
        return;
    Map by_name = params_by_bare_name(arena, model);
    Object *tables = object_clone(arena, stored, NULL);
    FOR_EACH(member, stored->members) {
        const Param *param = param_spelled(arena, &by_name, member->key, model->label);
        if (param && plan->cuts[param->index]->widths)
            object_put(arena, tables, member->key, list_widths(arena, plan->cuts[param->index]));
    }
    PUSH(arena, plan->rewrites, (Field){INFO "." WIDTHS, tables});
}
