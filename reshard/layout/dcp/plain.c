/* Any state dict that torch.distributed.checkpoint saved, as one file a tensor-parallel rank. Each file has
 * the nesting that was saved, with the weights cut by the rules that fit their names. */
#include "reshard/base/pattern.h"
#include "reshard/layout/dcp/distributed.h"
#include "reshard/layout/ranks/ranks.h"

/* Where bare weights go, since loaders of such files look there. */
static const char BARE_KEY[] = "module";

typedef struct {
    Objects weights; /* the path of their dict */
    bool is_bare;
    RankTemplates *templates;
} Plain;

/* ---- Paths ---- */

static Objects copy_path(Arena *arena, const Objects *path, size_t steps)
{
    Objects copy = {0};
    for (size_t i = 0; i < steps; i++)
        PUSH(arena, copy, object_detach(arena, path->items[i], NULL));
    return copy;
}

static const char *path_text(Arena *arena, const Objects *path, size_t from, size_t to)
{
    Buffer text = {0};
    for (size_t i = from; i < to; i++)
        buffer_printf(arena, &text, "%s%s", i > from ? "." : "", value_text(arena, path->items[i]));
    return text.items;
}

static bool is_below(const Objects *path, const Objects *prefix)
{
    for (size_t i = 0; i < prefix->count; i++)
        if (i + 1 >= path->count || !object_equal(path->items[i], prefix->items[i]))
            return false;
    return true;
}

/* The place of the path's last step, made if need be. A string is a step into a dict, and a number one into a
 * list. Returns NULL if something else is in the way. */
static Object *holder_of(Arena *arena, Object *root, const Objects *path)
{
    /* Lists are saved in order, but for their empty dicts. */
    enum { LONGEST_GAP = 64 };
    Object *holder = root;
    for (size_t i = 0;; i++) {
        Object *step = path->items[i];
        bool is_list = step->kind == OBJECT_INT;
        if (holder->kind != (is_list ? OBJECT_LIST : OBJECT_DICT) ||
            (is_list && (uint64_t)step->integer > holder->items.count + LONGEST_GAP))
            return NULL;
        while (is_list && holder->items.count <= (uint64_t)step->integer)
            object_append(arena, holder, object_none(arena));
        if (i + 1 == path->count)
            return holder;

        Object *inner = is_list ? holder->items.items[step->integer] : object_find(holder, step);
        if (object_is_none(inner))
            inner =
                object_container(arena, path->items[i + 1]->kind == OBJECT_INT ? OBJECT_LIST : OBJECT_DICT);
        if (is_list)
            holder->items.items[step->integer] = inner;
        else
            object_put(arena, holder, step, inner);
        holder = inner;
    }
}

/* Returns the dict or list that now holds the value. */
static Object *put_at(Arena *arena, Object *root, const Objects *path, Object *value, const char *label)
{
    if (!path->items)
        refuse("%s has an entry with no name; restore its .metadata", label);
    Object *holder = holder_of(arena, root, path);
    if (!holder)
        refuse("%s: other entries leave no place for %s; restore its .metadata", label,
               path_text(arena, path, 0, path->count));
    Object *last = path->items[path->count - 1];
    if (holder->kind == OBJECT_LIST)
        holder->items.items[last->integer] = value;
    else
        object_put(arena, holder, last, value);
    return holder;
}

/* ---- Sorting the entries ---- */

/* Whether the steps from `at` on are "state", a parameter, and one of its values. */
static bool is_state_at(const Model *model, const Objects *path, size_t at)
{
    if (at + 3 != path->count || !object_matches(path->items[at], "state"))
        return false;
    const char *param = object_text(path->items[at + 1]);
    const char *key = object_text(path->items[at + 2]);
    return key && (is_state_key(key) || (param && map_get(&model->by_name, param)));
}

/* How many steps lead to the optimizer that the entry is part of; 0 if to none. */
static size_t optimizer_depth(const Distributed *saved, const DcpEntry *entry)
{
    for (size_t i = 0; i + 1 < entry->path.count; i++) {
        if (object_matches(entry->path.items[i], "(optim|optimizer|optimizers|optimizer_state_dict)"))
            return i + 1;
        if (i && (object_matches(entry->path.items[i], "param_groups") ||
                  is_state_at(&saved->checkpoint->model, &entry->path, i)))
            return i;
    }
    return 0;
}

static size_t weights_depth(const DcpEntry *entry)
{
    for (size_t i = 0; i + 1 < entry->path.count && i < WEIGHTS_KEY_DEPTH; i++)
        if (object_matches(entry->path.items[i], WEIGHTS_KEYS))
            return i + 1;
    return 0;
}

/* The shallowest dict with such a name that holds tensors; failing that, the top level. */
static void find_weights(Distributed *saved, Plain *plain)
{
    bool has_bare = false;
    FOR_EACH(entry, saved->entries) {
        size_t depth = entry->dtype && !optimizer_depth(saved, entry) ? weights_depth(entry) : 0;
        has_bare |= entry->dtype && entry->path.count == 1;
        if (depth && (!plain->weights.count || depth < plain->weights.count))
            plain->weights = copy_path(saved->arena, &entry->path, depth);
        else if (depth && depth == plain->weights.count && !is_below(&entry->path, &plain->weights))
            refuse("%s has tensors under both `%s` and `%s`; save the model under one such key only",
                   *saved->name, path_text(saved->scratch, &plain->weights, 0, depth),
                   path_text(saved->scratch, &entry->path, 0, depth));
    }
    plain->is_bare = !plain->weights.count;
    if (plain->is_bare && !has_bare)
        refuse("%s lists no weights, neither bare nor under `model` or `module`; save them under such a key",
               *saved->name);
    if (plain->is_bare)
        PUSH(saved->arena, plain->weights, object_string(saved->arena, BARE_KEY));
}

static bool is_weight(const Plain *plain, const DcpEntry *entry)
{
    if (!plain->is_bare)
        return is_below(&entry->path, &plain->weights);
    return entry->path.count == 1 && (entry->dtype || pattern_match("*_extra_state", entry->name, NULL));
}

/* ---- Reading ---- */

static void read_weight(Distributed *saved, const Plain *plain, const DcpEntry *entry)
{
    const char *name =
        path_text(saved->scratch, &entry->path, plain->is_bare ? 0 : plain->weights.count, entry->path.count);
    if (entry->dtype)
        distributed_add(saved, &saved->checkpoint->model, name, distributed_tensor(saved, entry), NULL);
    else
        distributed_add(saved, &saved->checkpoint->model, name, NULL, distributed_object(saved, entry));
}

/* The param whose state the entry is: get_state_dict() names that "state.NAME.exp_avg". NULL for a single
 * number, which every rank gets unchanged. */
static const Param *followed_param(const Distributed *saved, const DcpEntry *entry, size_t depth,
                                   Verdict *verdict)
{
    const char *name = path_text(saved->scratch, &entry->path, depth, entry->path.count);
    const char *start = strstr(name, "state.");
    const char *end = strrchr(name, '.');
    const Param *param = NULL;
    if (start && end > start + strlen("state.")) {
        start += strlen("state.");
        param = map_find(&saved->checkpoint->model.by_name, start, (size_t)(end - start));
    }
    bool is_shaped = param && param->value.pieces &&
                     shape_equal(&param->value.pieces[0]->shape, &entry->shape) &&
                     (shape_elements(&entry->shape) > 1 || strcmp(end, ".step") != 0);
    if (param)
        verdict_add(saved->arena, verdict,
                    &(StateValue){end + 1, is_shaped ? FORM_SHAPED : FORM_SCALAR, entry->dtype, param->name,
                                  *saved->name});
    if (is_shaped)
        return param;
    if (shape_elements(&entry->shape) > 1)
        refuse(
            "%s %s in %s is optimizer state that matches no parameter by name and shape; give optimizer=drop",
            entry->name, shape_text(saved->scratch, &entry->shape), *saved->name);
    return NULL;
}

static void read_other(Distributed *saved, Plain *plain, Object *root, const DcpEntry *entry)
{
    Arena *arena = saved->arena;
    size_t depth = optimizer_depth(saved, entry);
    bool is_dropped = depth && !saved->checkpoint->folder->with_optimizer;
    Objects path = copy_path(arena, &entry->path, is_dropped ? depth : entry->path.count);
    if (depth)
        saved->checkpoint->optimizer = "plain";
    Object *value = entry->dtype || is_dropped ? object_none(arena) : distributed_object(saved, entry);
    const Object *holder = put_at(arena, root, &path, value, *saved->name);
    if (!entry->dtype || is_dropped)
        return;
    RankTemplates *templates = plain->templates;
    const Param *follows = depth ? followed_param(saved, entry, depth, &templates->loose_verdict) : NULL;
    const Logical *tensor = distributed_tensor(saved, entry);
    Loose loose = {holder, path.items[path.count - 1], .replica = tensor};
    if (follows) {
        const char *name = path_text(saved->scratch, &entry->path, 0, entry->path.count);
        /* A second optimizer's state has the first's keys, so it goes by its whole path. */
        Object *key = object_string(arena, strrchr(name, '.') + 1);
        key = param_state(follows, key) ? object_string(arena, name) : key;
        param_add_state(arena, follows, (State){.key = key, .value = on_one_rank(arena, tensor)});
        loose = (Loose){holder, loose.key, NULL, follows, key};
    }
    PUSH(arena, templates->loose, loose);
}

void distributed_read_plain(Distributed *saved)
{
    Arena *arena = saved->arena;
    Checkpoint *checkpoint = saved->checkpoint;
    Plain plain = {0};
    find_weights(saved, &plain);
    FOR_EACH(entry, saved->entries)
        if (is_weight(&plain, entry))
            read_weight(saved, &plain, entry);

    Object *root = object_container(arena, OBJECT_DICT);
    Object *weights = object_ordered_dict(arena);
    put_at(arena, root, &plain.weights, weights, *saved->name);
    ShardSet *set = shard_set_of(arena, root, *saved->name);
    set->keeps_optimizer = true;
    checkpoint->model.templates.ranks = plain.templates = rank_templates_new(arena, set, NULL);
    plain.templates->weights[0] = weights;
    plain.templates->adds_sizes = true;
    FOR_EACH(entry, saved->entries)
        if (!is_weight(&plain, entry))
            read_other(saved, &plain, root, entry);
    checkpoint_nominate(checkpoint);
    distributed_join(saved, &root, 1);
    set->params = checkpoint->model.params;
}
