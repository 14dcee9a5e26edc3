#include "reshard/convert/neutral.h"

#include <inttypes.h>

#include "reshard/convert/reorder.h"
#include "reshard/family/pattern.h"

static bool applies(Facts *facts, const Expr *condition)
{
    return !condition || value_is_true(facts_evaluate(facts, condition));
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

static Part *part_held(const Neutral *neutral, Arena *arena, const char *pattern, const Match *match)
{
    return map_get(&neutral->by_name, pattern_fill(arena, pattern, match));
}

/* ---- What the model should consist of ---- */

static void check_expressible(const Neutral *neutral, const Conversion *conversion, Facts *facts,
                              const char *as)
{
    const char *failure = checks_failure(&conversion->require, facts);
    if (failure)
        refuse("%s cannot be presented as=%s: %s", neutral->label, as, failure);
    FOR_EACH(setting, conversion->unmapped)
        if (applies(facts, setting->value))
            refuse("%s cannot be presented as=%s: no name map expresses its %s; if that does not change the "
                   "model's output, say so in rules=FILE with {\"convert\": {\"unmapped\": {\"%s\": false}}}",
                   neutral->label, as, setting->path, setting->path);
}

static void read_traits(Neutral *neutral, const Conversion *conversion, Facts *facts, const char *as)
{
    Arena *arena = facts->arena;
    Buffer unknown = {0};
    FOR_EACH(trait, conversion->traits) {
        Object *value = facts_get(facts, trait->fact);
        if (value)
            object_set(arena, neutral->traits, trait->fact, value);
        if (!applies(facts, trait->matters))
            continue;
        PUSH(arena, neutral->essential, trait->fact);
        if (!value)
            buffer_printf(arena, &unknown, "%s%s", unknown.count ? ", " : "", trait->fact);
    }
    if (unknown.count)
        refuse("%s does not record %s, which as=%s must know; give heads=, kv_heads= and vocab= as options, "
               "and the others under \"facts\" in rules=FILE",
               neutral->label, unknown.items, as);
}

static void expect_part(Neutral *neutral, const PartRule *rule, Facts *facts, const char *name)
{
    Part part = {.name = name, .is_vocab = rule->is_vocab};
    if (!applies(facts, rule->condition))
        return;
    if (!object_shape(facts_evaluate(facts, rule->shape), &part.shape) || !part.shape.axes ||
        !shape_elements(&part.shape))
        refuse("%s: its sizes give %s no possible shape; check its configuration, heads= and kv_heads=",
               neutral->label, name);
    PUSH(facts->arena, neutral->parts, part);
}

static bool is_in_layers(const PartRule *rule)
{
    return strchr(rule->name, '{');
}

/* Adjacent rules with a {layer} are repeated together, which keeps each layer's tensors together. */
static void expect_parts(Neutral *neutral, const Checkpoint *source, Facts *facts)
{
    Arena *arena = facts->arena;
    int64_t layers = facts_count(facts, "num_layers");
    if ((size_t)layers > source->model.params.count)
        refuse("%s has too few tensors for its %" PRId64 " layers", neutral->label, layers);
    const PartRule *rules = source->family->conversion.parts.items;
    size_t count = source->family->conversion.parts.count;
    for (size_t first = 0, end; first < count; first = end) {
        for (end = first + 1; end < count && is_in_layers(&rules[end]) == is_in_layers(&rules[first]);)
            end++;
        for (int64_t layer = 0; layer < (is_in_layers(&rules[first]) ? layers : 1); layer++) {
            Match number;
            pattern_match("{layer}", arena_printf(arena, "%" PRId64, layer), &number);
            for (size_t i = first; i < end; i++)
                expect_part(neutral, &rules[i], facts, pattern_fill(arena, rules[i].name, &number));
        }
    }
    FOR_EACH(part, neutral->parts)
        map_set(arena, &neutral->by_name, part->name, part);
}

/* ---- From a family's tensors ---- */

typedef struct {
    Neutral *neutral;
    const Checkpoint *source;
    Facts *facts;
    const char *as;
} Unpacker;

/* A second tensor for the same part, as a tied head may be, must be a copy. */
static void fill_part(const Unpacker *unpacker, Part *part, const Param *param, const Logical *tensor)
{
    Arena *arena = unpacker->facts->arena;
    if (!part->tensor) {
        part->tensor = tensor;
        part->origin = param;
    } else if (param->whole != part->origin->whole) {
        const Logical *copies[] = {part->tensor, tensor};
        const char *label =
            arena_printf(arena, "%s, tied to %s, of %s", param->name, part->origin->name, param->files[0]);
        part->tensor =
            replicas_join(arena, copies, 2, unpacker->source->folder->site->options->source.replicas, label);
    }
}

/* Returns false if the model has no such parts. */
static bool unpack(const Unpacker *unpacker, const Param *param, const NameRule *rule, const Match *match)
{
    Facts *facts = unpacker->facts;
    Arena *arena = facts->arena;
    Part *parts[MAX_FUSED];
    int64_t groups = groups_of(rule, facts);
    int64_t rows = 0;
    bool divides = true;
    for (size_t i = 0; i < rule->holds.count; i++) {
        parts[i] = part_held(unpacker->neutral, arena, rule->holds.items[i], match);
        if (!parts[i] || !param->whole->dtype->floating)
            return false;
        rows += parts[i]->shape.size[0];
        divides &= parts[i]->shape.size[0] % groups == 0;
    }

    const Logical *whole = rule->transposed ? logical_transpose(arena, param->whole) : param->whole;
    Shape expected = parts[0]->shape;
    expected.size[0] = rows;
    if (parts[0]->is_vocab && whole->shape.axes && whole->shape.size[0] > rows)
        whole = logical_narrow(arena, whole, 0, 0, rows);
    if (!divides || !shape_equal(&whole->shape, &expected))
        refuse("%s of %s has shape %s, but the model's sizes call for %s%s; check its configuration, heads=, "
               "kv_heads= and vocab=",
               param->name, param->files[0], shape_text(arena, &param->whole->shape),
               rule->transposed ? "the transpose of " : "", shape_text(arena, &expected));
    if (rule->rotary_pairs)
        whole = logical_shuffle(arena, whole, half_a_head(facts), 2);

    int64_t start = 0;
    for (size_t i = 0; i < rule->holds.count; i++) {
        int64_t run = parts[i]->shape.size[0] / groups;
        fill_part(unpacker, parts[i], param, logical_pick(arena, whole, groups, start, run));
        start += run;
    }
    return true;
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

static void take_param(const Unpacker *unpacker, const Param *param)
{
    Match match;
    FOR_EACH(rule, unpacker->source->family->conversion.names)
        if (match_from_zero(unpacker->facts, rule->name, param->name, &match) &&
            applies(unpacker->facts, rule->condition) &&
            (!rule->holds.count || unpack(unpacker, param, rule, &match)))
            return;
    refuse("%s of %s has no counterpart under as=%s; if it is no weight, say so in rules=FILE with "
           "{\"convert\": {\"names\": [{\"name\": \"%s\", \"holds\": []}]}}",
           param->name, param->files[0], unpacker->as, param->name);
}

/* Traits are about whole tensors, whereas a source's evidence is one rank's pieces. */
static Facts whole_facts(Arena *arena, const Checkpoint *source)
{
    Evidence *evidence = NEW(arena, Evidence);
    *evidence = source->evidence;
    memset(&evidence->tensors, 0, sizeof evidence->tensors);
    FOR_EACH(param, source->model.params)
        if ((*param)->whole)
            PUSH(arena, evidence->tensors,
                 (Sighting){(*param)->name, (*param)->whole->dtype, (*param)->whole->shape});
    Facts facts = checkpoint_facts(arena, source, source->family, &source->sizes);
    facts.evidence = evidence;
    facts_give(&facts, "drops_padding", object_bool(arena, true));
    return facts;
}

Neutral *neutral_read(Arena *arena, const Checkpoint *source, const char *as)
{
    const Conversion *conversion = &source->family->conversion;
    Neutral *neutral = NEW(arena, Neutral);
    *neutral = (Neutral){.label = source->folder->label, .traits = object_container(arena, OBJECT_DICT)};
    if (!conversion->parts.count)
        refuse("%s cannot be presented as=%s: the family %s has no name map; write one under \"convert\" in "
               "rules=FILE",
               neutral->label, as, source->family->name);
    Facts facts = whole_facts(arena, source);
    check_expressible(neutral, conversion, &facts, as);
    read_traits(neutral, conversion, &facts, as);
    expect_parts(neutral, source, &facts);

    FOR_EACH(param, source->model.params)
        if ((*param)->whole)
            take_param(&(Unpacker){neutral, source, &facts, as}, *param);
    FOR_EACH(part, neutral->parts)
        if (!part->tensor)
            refuse("%s has no tensor for the model's %s, which as=%s needs; restore the missing files, or "
                   "mend its configuration",
                   neutral->label, part->name, as);
    return neutral;
}

/* ---- To a family's tensors ---- */

static Param *add_entry(Checkpoint *target, const char *name)
{
    Arena *arena = target->folder->arena;
    ShardSet *set = target->sets.items[0];
    Param *param = model_add(arena, &target->model, name, set->names, 1);
    PUSH(arena, set->params, param);
    return param;
}

/* Does nothing unless the model has every part that the rule fuses. */
static void pack(const Neutral *neutral, Checkpoint *target, Facts *facts, const NameRule *rule,
                 const Match *match, bool *placed)
{
    Arena *arena = facts->arena;
    const Part *parts[MAX_FUSED];
    const Logical *tensors[MAX_FUSED];
    for (size_t i = 0; i < rule->holds.count; i++) {
        parts[i] = part_held(neutral, arena, rule->holds.items[i], match);
        if (!parts[i])
            return;
        tensors[i] = parts[i]->tensor;
    }
    for (size_t i = 0; i < rule->holds.count; i++)
        placed[parts[i] - neutral->parts.items] = true;

    const Logical *whole = logical_interleave(arena, tensors, rule->holds.count, groups_of(rule, facts));
    if (rule->rotary_pairs)
        whole = logical_shuffle(arena, whole, 2, half_a_head(facts));
    Param *param = add_entry(target, pattern_fill(arena, rule->name, match));
    param->pieces = NEW(arena, const Logical *);
    param->pieces[0] = rule->transposed ? logical_transpose(arena, whole) : whole;

    const char *blank = rule->blank ? pattern_fill(arena, rule->blank, match) : NULL;
    if (blank && !map_get(&target->model.by_name, blank)) {
        param = add_entry(target, blank);
        param->stored = NEW(arena, Object *);
        param->stored[0] = object_none(arena);
    }
}

const Part *neutral_write(const Neutral *neutral, Checkpoint *target, Facts *facts)
{
    bool *placed = NEW_ARRAY(facts->arena, bool, neutral->parts.count);
    Match match;
    FOR_EACH(part, neutral->parts)
        FOR_EACH(rule, target->family->conversion.names)
            if (rule->holds.count && !rule->read_only &&
                pattern_match(rule->holds.items[0], part->name, &match) && applies(facts, rule->condition))
                pack(neutral, target, facts, rule, &match, placed);
    for (size_t i = 0; i < neutral->parts.count; i++)
        if (!placed[i])
            return &neutral->parts.items[i];
    return NULL;
}
