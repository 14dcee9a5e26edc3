#include "reshard/pass/rename.h"

#include <ctype.h>
#include <inttypes.h>
#include <sys/param.h>

#include "reshard/tensor/chunks.h"
#include "reshard/tensor/reorder.h"

/* Of fused Q, K and V, the first two. */
enum { ROTATED = 2 };

bool name_rule_applies(const NameRule *rule, Facts *facts, const Match *match)
{
    return !rule->condition ||
           value_is_true(facts_evaluate_in_layer(facts, rule->condition, match_number(match, "layer")));
}

static int64_t groups_of(const NameRule *rule, Facts *facts)
{
    int64_t groups = 1;
    if (rule->groups && (!object_integer(facts_evaluate(facts, rule->groups), &groups) || groups <= 0))
        refuse("%s: \"groups\" does not come out as a count; give qkv=, heads= and kv_heads=", rule->place);
    return groups;
}

static int64_t half_a_head(Facts *facts)
{
    int64_t size = facts_count(facts, "head_size");
    if (size % 2)
        refuse("a head of %" PRId64 " rows cannot be rotated in pairs; give the true heads=", size);
    return size / 2;
}

static Param *param_named(Arena *scratch, const Model *model, const char *pattern, const Match *match)
{
    return map_get(&model->by_name, pattern_fill(scratch, pattern, match));
}

/* Returns false unless the model has all that the rule holds. */
static bool find_held(Arena *scratch, const Model *model, const NameRule *rule, const Match *match,
                      Param *held[MAX_FUSED])
{
    for (size_t i = 0; i < rule->holds.count; i++)
        if (!(held[i] = param_named(scratch, model, rule->holds.items[i], match)))
            return false;
    return true;
}

/* Translates the name of a tensor of multi-token prediction, from its stored name if `is_stored` and else to
 * it. Any other name stays. */
static const char *rename_extra(Arena *arena, const NameMap *map, Facts *facts, const char *name,
                                bool is_stored)
{
    Match match;
    FOR_EACH(rule, *map) {
        if (!rule->is_extra_layer ||
            !pattern_match(is_stored ? rule->name : rule->holds.items[0], name, &match))
            continue;
        int64_t layer =
            match_number(&match, "layer") + (is_stored ? 1 : -1) * facts_count(facts, "num_layers");
        if (layer < 0)
            break;
        const char *pattern = is_stored ? rule->holds.items[0] : rule->name;
        pattern_match(pattern, pattern_fill(arena, pattern, &match), &match);
        return match_renumber(arena, &match, "layer", layer);
    }
    return name;
}

/* ---- Splitting ---- */

/* One tensor, and those in its rows. */
typedef struct {
    Facts *facts;
    const NameRule *rule;
    const Param *param;
    Param *held[MAX_FUSED];
    int64_t groups;
    int64_t rows;
    int64_t expert; /* if the tensor has an item for each; else -1 */
} Splitting;

/* The param's values, or any of its state, with the held tensors in its rows. */
static const Logical *as_rows(const Splitting *splitting, const Logical *tensor)
{
    Arena *arena = splitting->facts->arena;
    const NameRule *rule = splitting->rule;
    if (splitting->expert >= 0)
        tensor = logical_item(arena, tensor, splitting->expert);
    if (rule->is_stacked && tensor->shape.axes > 1 && (size_t)tensor->shape.size[0] == rule->holds.count) {
        const Logical *items[MAX_FUSED];
        for (size_t i = 0; i < rule->holds.count; i++)
            items[i] = logical_item(arena, tensor, (int64_t)i);
        tensor = logical_join(arena, items, rule->holds.count, 0);
    }
    tensor = rule->transposed ? logical_transpose(arena, tensor) : tensor;
    if (!tensor->shape.axes || tensor->shape.size[0] < rule->lead_rows)
        return tensor;
    return logical_narrow(arena, tensor, 0, rule->lead_rows, tensor->shape.size[0] - rule->lead_rows);
}

static void check_shape(const Splitting *splitting)
{
    Arena *arena = splitting->facts->arena;
    const Param *param = splitting->param;
    const Param *first = splitting->held[0];
    Shape found = as_rows(splitting, param->value.whole)->shape;
    Shape expected = first->value.whole->shape;
    expected.size[0] = splitting->rows;
    if (first->cut->is_vocab && found.axes && found.size[0] > splitting->rows)
        found.size[0] = splitting->rows;
    if (!shape_equal(&found, &expected))
        refuse(
            "%s of %s has shape %s, but the model's sizes call for %s%s%s; check its configuration, heads=, "
            "kv_heads= and vocab=",
            param->name, param->files[0], shape_text(arena, &param->value.whole->shape),
            splitting->expert >= 0 ? "each expert to have " : "",
            splitting->rule->transposed ? "the transpose of " : "", shape_text(arena, &expected));
    for (size_t i = 0; i < splitting->rule->holds.count; i++)
        if (splitting->held[i]->value.whole->shape.size[0] % splitting->groups)
            refuse("%s of %s cannot hold its fused tensors in %" PRId64
                   " equal groups; check qkv=, heads= and kv_heads=",
                   param->name, param->files[0], splitting->groups);
}

/* The rows of one of the held tensors, from the param's values or from any of its state. */
static const Logical *take_rows(const Splitting *splitting, const Logical *tensor, size_t which)
{
    Arena *arena = splitting->facts->arena;
    tensor = logical_narrow(arena, as_rows(splitting, tensor), 0, 0, splitting->rows);
    int64_t start = 0;
    for (size_t i = 0; i < which; i++)
        start += splitting->held[i]->value.whole->shape.size[0] / splitting->groups;
    tensor = logical_pick(arena, tensor, splitting->groups, start,
                          splitting->held[which]->value.whole->shape.size[0] / splitting->groups);
    if (splitting->rule->rotary_pairs && which < ROTATED)
        return logical_shuffle(arena, tensor, half_a_head(splitting->facts), 2);
    return tensor;
}

/* Gives a held param its values. If a second tensor holds it too, as a tied head may, the two are replicas.
 */
static void fill(const Splitting *splitting, const Model *from, size_t which)
{
    Arena *arena = splitting->facts->arena;
    const Param *param = splitting->param;
    Param *held = splitting->held[which];
    const Logical *tensor = take_rows(splitting, param->value.whole, which);
    if (!held->value.pieces) {
        held->source_name = param->name;
        held->files = param->files;
        held->value = on_one_rank(arena, tensor);
        FOR_EACH(state, param_owner(param)->state)
            param_add_state(
                arena, held,
                (State){.key = state->key,
                        .value = on_one_rank(arena, take_rows(splitting, state->value.whole, which))});
    } else if (param->value.whole !=
               ((const Param *)map_get(&from->by_name, held->source_name))->value.whole) {
        const Logical *copies[] = {held->value.whole, tensor};
        const char *label =
            arena_printf(arena, "%s, tied to %s, of %s", param->name, held->source_name, param->files[0]);
        held->value = on_one_rank(arena, replicas_join(arena, copies, 2, from->options->replicas, label));
    }
}

/* Matches the name, with its {layer} counted from the family's first. */
static bool match_from_zero(Facts *facts, const char *pattern, const char *name, Match *match)
{
    int64_t first;
    if (!pattern_match(pattern, name, match))
        return false;
    if (!object_integer(facts_get(facts, "first_layer"), &first) || first <= 0)
        return true;
    int64_t layer = match_number(match, "layer") - first;
    return pattern_match(pattern, match_renumber(facts->arena, match, "layer", layer), match);
}

/* Returns false unless `to` has all that the rule holds. */
static bool split_one(Arena *scratch, Splitting splitting, Match match, const Model *from, Model *to)
{
    const NameRule *rule = splitting.rule;
    if (splitting.expert >= 0)
        match_add_number(scratch, &match, "{expert}", splitting.expert);
    if (!find_held(scratch, to, rule, &match, splitting.held))
        return false;
    splitting.groups = groups_of(rule, splitting.facts);
    for (size_t i = 0; i < rule->holds.count; i++)
        splitting.rows += splitting.held[i]->value.whole->shape.size[0];
    check_shape(&splitting);
    for (size_t i = 0; i < rule->holds.count; i++)
        fill(&splitting, from, i);
    return true;
}

/* Returns whether the map has an entry for the param. Unless `copies` is NULL, one that is a layer's copy of
 * another tensor is only added there, to be split after the original. */
static bool split(Arena *scratch, const NameMap *map, Facts *facts, const Model *from, Param *param,
                  Model *to, Params *copies)
{
    const char *name = rename_extra(scratch, map, facts, param->name, true);
    const Shape *shape = &param->value.whole->shape;
    Match match;
    FOR_EACH(rule, *map) {
        if (rule->is_extra_layer || !match_from_zero(facts, rule->name, name, &match) ||
            !name_rule_applies(rule, facts, &match))
            continue;
        if (rule->beside && copies)
            PUSH(facts->arena, *copies, param);
        if (!rule->holds.count || (rule->beside && copies))
            return true;
        Splitting splitting = {facts, rule, param, .expert = name_stacks_experts(rule) ? 0 : -1};
        if (!param->value.whole->dtype->floating || !split_one(scratch, splitting, match, from, to))
            continue;
        while (splitting.expert >= 0 && ++splitting.expert < shape->size[0])
            if (!split_one(scratch, splitting, match, from, to))
                return false;
        return true;
    }
    return false;
}

const Param *names_split(const NameMap *map, Facts *facts, const Model *from, Model *to)
{
    Arena *scratch = arena_child(facts->arena);
    Params copies = {0};
    FOR_EACH(param, from->params) {
        if ((*param)->value.whole && !split(scratch, map, facts, from, *param, to, &copies))
            return *param;
        arena_clear(scratch);
    }
    FOR_EACH(param, copies)
        if (!split(scratch, map, facts, from, *param, to, NULL))
            return *param;
    return NULL;
}

/* ---- Fusing ---- */

typedef struct {
    const NameMap *map;
    Facts *facts;
    Arena *scratch;
    const Model *from;
    Model *to;
} Fuser;

/* Whether the rule's entry is written, with this param as the first that it holds. If so, fills `held`. */
static bool is_first_held(const Fuser *fuser, const NameRule *rule, const Param *param, Match *match,
                          Param *held[MAX_FUSED])
{
    if (!rule->holds.count || rule->read_only || rule->is_blank || rule->is_extra_layer ||
        !pattern_match(rule->beside ? rule->beside : rule->holds.items[0], param->name, match) ||
        !name_rule_applies(rule, fuser->facts, match) ||
        (rule->without && param_named(fuser->scratch, fuser->from, rule->without, match)))
        return false;
    held[0] = (Param *)param;
    if (rule->beside)
        return find_held(fuser->scratch, fuser->from, rule, match, held);
    for (size_t i = 1; i < rule->holds.count; i++) {
        held[i] = param_named(fuser->scratch, fuser->from, rule->holds.items[i], match);
        if (!held[i] || !held[i]->value.pieces || !param->value.pieces)
            return false;
    }
    return true;
}

static const char *stored_name(const Fuser *fuser, const char *pattern, const Match *match)
{
    return rename_extra(fuser->scratch, fuser->map, fuser->facts,
                        pattern_fill(fuser->scratch, pattern, match), false);
}

static Param *add_renamed(const Fuser *fuser, const Param *original, const char *name)
{
    if (map_get(&fuser->to->by_name, name))
        refuse("%s: %s would be a second %s; fix the name map in rules=FILE", fuser->from->label,
               original->name, name);
    Param *param = model_add(fuser->facts->arena, fuser->to, name, original->files, 1);
    size_t index = param->index;
    *param = *original;
    param->name = param->key = name;
    param->index = index;
    param->tied = NULL;
    param->aliases = (Params){0};
    return param;
}

static void add_blank(const Fuser *fuser, const char *pattern, const Match *match, const Param *beside)
{
    Arena *arena = fuser->facts->arena;
    const char *name = stored_name(fuser, pattern, match);
    if (map_get(&fuser->to->by_name, name))
        return;
    Param *param = model_add(arena, fuser->to, arena_strdup(arena, name), beside->files, 1);
    param->stored = NEW(arena, Object *);
    param->stored[0] = object_none(arena);
}

/* The param's values if `state` is NULL, else its state of that kind. */
static const Logical *tensor_of(const Param *param, const State *state)
{
    const State *own = state ? param_state(param, state->key) : NULL;
    if (state && !own)
        refuse("%s of %s lacks optimizer state that the tensors fused with it have; give optimizer=drop",
               param->name, param->files[0]);
    return (own ? &own->value : &param->value)->pieces[0];
}

static const Logical *fuse_one(const Fuser *fuser, const NameRule *rule, Param *const *held,
                               const State *state)
{
    Arena *arena = fuser->facts->arena;
    const Logical *tensors[MAX_FUSED] = {0};
    for (size_t i = 0; i < rule->holds.count; i++)
        tensors[i] = tensor_of(held[i], state);
    if (rule->rotary_pairs)
        for (size_t i = 0; i < MIN(rule->holds.count, ROTATED); i++)
            tensors[i] = logical_shuffle(arena, tensors[i], 2, half_a_head(fuser->facts));
    if (rule->is_stacked)
        return logical_stack(arena, tensors, rule->holds.count);
    const Logical *tensor =
        logical_interleave(arena, tensors, rule->holds.count, groups_of(rule, fuser->facts));
    if (rule->lead_rows) {
        Shape lead = tensor->shape;
        lead.size[0] = rule->lead_rows;
        tensor = logical_join(arena, (const Logical *[]){logical_zeros(arena, tensor->dtype, &lead), tensor},
                              2, 0);
    }
    return rule->transposed ? logical_transpose(arena, tensor) : tensor;
}

/* For a stack of experts, `match` and `held` are the first one's. */
static Sharded fuse(const Fuser *fuser, const NameRule *rule, const Match *match, Param *const *held,
                    const State *state)
{
    Arena *arena = fuser->facts->arena;
    if (!name_stacks_experts(rule))
        return on_one_rank(arena, fuse_one(fuser, rule, held, state));
    VECTOR(const Logical *) items = {0};
    Param *of_expert[MAX_FUSED];
    Match next;
    while (pattern_match(rule->holds.items[0],
                         match_renumber(fuser->scratch, match, "expert", (int64_t)items.count), &next) &&
           find_held(fuser->scratch, fuser->from, rule, &next, of_expert))
        PUSH(fuser->scratch, items, fuse_one(fuser, rule, of_expert, state));
    return on_one_rank(arena, logical_stack(arena, items.items, items.count));
}

static void add_fused(const Fuser *fuser, const NameRule *rule, const Param *first)
{
    Arena *arena = fuser->facts->arena;
    Param *held[MAX_FUSED];
    Match match;
    if (!rule->name || !is_first_held(fuser, rule, first, &match, held) ||
        (name_stacks_experts(rule) && match_number(&match, "expert")))
        return;
    Param *param = add_renamed(fuser, held[0], arena_strdup(arena, stored_name(fuser, rule->name, &match)));
    if (rule->holds.count > 1 || rule->rotary_pairs || rule->transposed || rule->is_stacked ||
        rule->lead_rows || name_stacks_experts(rule)) {
        param->value = fuse(fuser, rule, &match, held, NULL);
        param->stored = NULL;
        memset(&param->state, 0, sizeof param->state);
        FOR_EACH(state, held[0]->state)
            param_add_state(arena, param,
                            (State){.key = state->key, .value = fuse(fuser, rule, &match, held, state)});
    }
    if (rule->blank)
        add_blank(fuser, rule->blank, &match, first);
}

/* For each param, the first rule that holds it, or NULL. */
static const NameRule **choose_rules(const Fuser *fuser, Arena *arena, const NameMap *map)
{
    const NameRule **chosen = NEW_ARRAY(arena, const NameRule *, fuser->from->params.count);
    FOR_EACH(param, fuser->from->params) {
        Param *held[MAX_FUSED];
        Match match;
        FOR_EACH(rule, *map)
            if (!chosen[(*param)->index] && !rule->is_copy &&
                is_first_held(fuser, rule, *param, &match, held))
                for (size_t i = 0; i < rule->holds.count; i++)
                    chosen[held[i]->index] = rule;
        arena_clear(fuser->scratch);
    }
    return chosen;
}

const Param *names_fuse(const NameMap *map, Facts *facts, const Model *from, Model *to)
{
    Fuser fuser = {map, facts, arena_child(facts->arena), from, to};
    const NameRule **chosen = choose_rules(&fuser, facts->arena, map);
    const Param *unnamed = NULL;
    FOR_EACH(param, from->params) {
        if (chosen[(*param)->index])
            add_fused(&fuser, chosen[(*param)->index], *param);
        else
            add_renamed(&fuser, *param, (*param)->name);
        unnamed = unnamed || chosen[(*param)->index] ? unnamed : *param;
        FOR_EACH(rule, *map)
            if (rule->is_copy)
                add_fused(&fuser, rule, *param);
        arena_clear(fuser.scratch);
    }
    Match match;
    FOR_EACH(rule, *map)
        for (size_t i = 0, count = rule->is_blank ? to->params.count : 0; i < count; i++)
            if (pattern_match(rule->holds.items[0], to->params.items[i]->name, &match))
                add_blank(&fuser, rule->name, &match, to->params.items[i]);
    return unnamed;
}

const char *names_rename(Arena *arena, const NameMap *map, Facts *facts, const Model *from,
                         const Param *param)
{
    Fuser fuser = {map, facts, arena, from, NULL};
    Param *held[MAX_FUSED];
    Match match;
    FOR_EACH(rule, *map)
        if (is_first_held(&fuser, rule, param, &match, held))
            return rule->name ? pattern_fill(arena, rule->name, &match) : NULL;
    return param->name;
}

const char *name_translate(Arena *arena, const NameMap *map, const char *name, bool is_held)
{
    Match match;
    FOR_EACH(rule, *map)
        if (pattern_match(is_held ? rule->holds.items[0] : rule->name, name, &match))
            return pattern_fill(arena, is_held ? rule->name : rule->holds.items[0], &match);
    return name;
}

/* ---- Stacks ---- */

int64_t name_stack(Arena *arena, const NameRule *stack, const char **name)
{
    Match match;
    if (!pattern_match(stack->holds.items[0], *name, &match) || !match.count)
        return -1;
    Capture *rest = &match.captures[match.count - 1];
    Match number;
    if (!pattern_match("{item}.*", rest->text, &number))
        return -1;
    *rest = (Capture){rest->field, number.captures[1].text, number.captures[1].size};
    *name = pattern_fill(arena, stack->name, &match);
    return match_number(&number, "item");
}

bool name_unstack(Arena *arena, const NameRule *stack, const char **name, int64_t index)
{
    Match match;
    if (!pattern_match(stack->name, *name, &match))
        return false;
    Capture *rest = &match.captures[match.count - 1];
    bool is_stacked = !isdigit((unsigned char)*rest->text);
    if (is_stacked) {
        rest->text = arena_printf(arena, "%" PRId64 ".%s", index, rest->text);
        rest->size = strlen(rest->text);
    }
    *name = pattern_fill(arena, stack->holds.items[0], &match);
    return is_stacked;
}
