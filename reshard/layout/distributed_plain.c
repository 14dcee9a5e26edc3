/* Any state dict that torch.distributed.checkpoint saved, as one file a tensor-parallel rank. Each file has
 * the nesting that was saved, with the weights cut by the rules that fit their names. */
#include "reshard/family/pattern.h"
#include "reshard/layout/distributed.h"
#include "reshard/layout/layout.h"
#include "reshard/view/writer.h"

/* As in {"app": {"model": ...}}. */
enum { DEEPEST_WEIGHTS = 3 };

/* Where bare weights go, since loaders of such files look there. */
static const char BARE_KEY[] = "module";

/* A tensor outside the model. */
typedef struct {
    Objects path;
    const Logical *value;
    const Param *follows; /* the parameter whose optimizer state it is, or NULL for a replica */
} Loose;

/* A checkpoint's state. */
typedef struct {
    Objects weights; /* the path of their dict */
    bool is_bare;
    VECTOR(Loose) loose;
} Plain;

/* ---- Paths ---- */

static bool step_is(const Object *step, const char *pattern)
{
    return object_text(step) && pattern_match(pattern, object_text(step), NULL);
}

static Objects copy_path(Arena *arena, const Objects *path, size_t steps)
{
    Objects copy = {0};
    for (size_t i = 0; i < steps; i++)
        PUSH(arena, copy, object_detach(arena, path->items[i]));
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

static void put_at(Arena *arena, Object *root, const Objects *path, Object *value, const char *label)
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
}

/* ---- Telling the entries apart ---- */

/* How many steps lead to the optimizer that the entry is part of; 0 if to none. */
static size_t optimizer_depth(const DcpEntry *entry)
{
    for (size_t i = 0; i + 1 < entry->path.count; i++) {
        if (step_is(entry->path.items[i], "(optim|optimizer|optimizers|optimizer_state_dict)"))
            return i + 1;
        if (i && step_is(entry->path.items[i], "param_groups"))
            return i;
        if (i && step_is(entry->path.items[i], "state") && i + 3 == entry->path.count &&
            step_is(entry->path.items[i + 2], "(step|exp_avg|exp_avg_sq|momentum_buffer)"))
            return i;
    }
    return 0;
}

static size_t weights_depth(const DcpEntry *entry)
{
    for (size_t i = 0; i + 1 < entry->path.count && i < DEEPEST_WEIGHTS; i++)
        if (step_is(entry->path.items[i], "(model|module|state_dict|model_state_dict)"))
            return i + 1;
    return 0;
}

/* The shallowest dict with such a name that holds tensors; failing that, the top level. */
static void find_weights(Distributed *saved, Plain *plain)
{
    bool has_bare = false;
    FOR_EACH(entry, saved->entries) {
        size_t depth = entry->dtype && !optimizer_depth(entry) ? weights_depth(entry) : 0;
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
        distributed_add(saved, name, distributed_tensor(saved, entry), NULL);
    else
        distributed_add(saved, name, NULL, distributed_object(saved, entry));
}

/* get_state_dict() files a parameter's state as "state.NAME.exp_avg". A single number is the same everywhere.
 */
static const Param *followed_param(const Distributed *saved, const DcpEntry *entry, size_t depth)
{
    const char *name = path_text(saved->scratch, &entry->path, depth, entry->path.count);
    const char *start = strstr(name, "state.");
    const char *end = strrchr(name, '.');
    const Param *param = NULL;
    if (start && end > start + strlen("state.")) {
        start += strlen("state.");
        param = map_find(&saved->checkpoint->model.by_name, start, (size_t)(end - start));
    }
    if (param && param->pieces && shape_equal(&param->pieces[0]->shape, &entry->shape))
        return param;
    if (shape_elements(&entry->shape) > 1)
        refuse(
            "%s %s in %s is optimizer state that matches no parameter by name and shape; give optimizer=drop",
            entry->name, shape_text(saved->scratch, &entry->shape), *saved->name);
    return NULL;
}

static void read_other(Distributed *saved, Plain *plain, Object *document, const DcpEntry *entry)
{
    Arena *arena = saved->arena;
    size_t depth = optimizer_depth(entry);
    bool is_dropped = depth && !saved->checkpoint->folder->with_optimizer;
    Objects path = copy_path(arena, &entry->path, is_dropped ? depth : entry->path.count);
    if (depth)
        saved->checkpoint->optimizer = "plain";
    if (entry->dtype && !is_dropped) {
        const Param *follows = depth ? followed_param(saved, entry, depth) : NULL;
        PUSH(arena, plain->loose, (Loose){path, distributed_tensor(saved, entry), follows});
    }
    Object *value = entry->dtype || is_dropped ? object_none(arena) : distributed_object(saved, entry);
    put_at(arena, document, &path, value, *saved->name);
}

/* ---- The family ---- */

static size_t count_covered(const Family *family, const Model *model)
{
    size_t covered = 0;
    FOR_EACH(param, model->params) {
        bool has_rule = false;
        FOR_EACH(rule, family->rules)
            has_rule = has_rule || pattern_match_any(&rule->patterns, (*param)->name, NULL);
        covered += has_rule;
    }
    return covered;
}

/* No file name narrows the families down, so those that have rules for the most tensors remain. Between
 * equals, those win whose own files are like the ones presented. */
static void nominate_families(Checkpoint *checkpoint)
{
    const Catalog *catalog = checkpoint->folder->site->catalog;
    size_t best = 0;
    FOR_EACH(family, catalog->families) {
        if (!(*family)->layout || !catalog_considers(catalog, *family, (*family)->layout))
            continue;
        size_t score =
            2 * count_covered(*family, &checkpoint->model) + !strcmp((*family)->layout, ranks_layout.name);
        if (score > best)
            checkpoint->nominees.count = 0;
        if (score >= best) {
            best = score;
            PUSH(checkpoint->folder->arena, checkpoint->nominees, *family);
        }
    }
}

/* ---- Placing ---- */

static const Logical *loose_piece(Arena *arena, const Plan *plan, const Loose *loose, int rank)
{
    const Cut *cut = loose->follows ? &plan->cuts[loose->follows->index] : NULL;
    return cut && cut->axis != NOT_CUT ? cut_piece(arena, cut, loose->value, rank, plan->sizes.mp)
                                       : loose->value;
}

static const Recipe *build_rank(Arena *arena, const VirtualFile *file)
{
    const Plan *plan = file->plan;
    const Checkpoint *checkpoint = plan->checkpoint;
    const Plain *plain = checkpoint->state;
    const char *label = checkpoint->folder->label;
    Writer *writer = writer_begin(arena, plan, checkpoint->sets.items[0], file->place.mp);
    /* The optimizer is already as the view wants it, so it must not stay cleared. */
    Object *root = writer->document.root =
        object_clone(arena, checkpoint->sets.items[0]->shards[0].document.root, NULL);

    Object *weights = object_ordered_dict(arena);
    FOR_EACH(param, checkpoint->model.params)
        writer_put(writer, weights, *param, NULL);
    put_at(arena, root, &plain->weights, weights, label);
    FOR_EACH(loose, plain->loose)
        put_at(arena, root, &loose->path,
               logical_object(arena, loose_piece(arena, plan, loose, file->place.mp)), label);
    object_set(arena, root, "mp_world_size", object_int(arena, plan->sizes.mp));
    object_set(arena, root, "dp_world_size", object_int(arena, plan->sizes.dp));
    return writer_finish(writer);
}

static void place_plain(Plan *plan)
{
    Arena *arena = plan->arena;
    plan_allow_only(plan, "dp");
    for (int rank = 0; rank < plan->sizes.mp; rank++)
        plan_add(plan, (VirtualFile){.path = arena_printf(arena, "mp_rank_%02d_model_states.pt", rank),
                                     .build = build_rank,
                                     .place = {.mp = rank},
                                     .rank = arena_printf(arena, "mp=%d", rank)});
}

static const Layout plain_layout = {.name = "distributed", .place = place_plain};

void distributed_read_plain(Distributed *saved)
{
    Arena *arena = saved->arena;
    Checkpoint *checkpoint = saved->checkpoint;
    Plain *plain = checkpoint->state = NEW(arena, Plain);
    checkpoint->layout = &plain_layout;
    find_weights(saved, plain);
    FOR_EACH(entry, saved->entries)
        if (is_weight(plain, entry))
            read_weight(saved, plain, entry);

    Object *document = object_container(arena, OBJECT_DICT);
    put_at(arena, document, &plain->weights, object_ordered_dict(arena), *saved->name);
    FOR_EACH(entry, saved->entries)
        if (!is_weight(plain, entry))
            read_other(saved, plain, document, entry);
    nominate_families(checkpoint);
    distributed_lift(saved, &document, 1);
}
