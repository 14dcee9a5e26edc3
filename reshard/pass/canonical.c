#include "reshard/pass/canonical.h"

#include <inttypes.h>
#include <sys/param.h>

#include "reshard/model/join.h"
#include "reshard/pass/rename.h"
#include "reshard/tensor/low_rank.h"

/* Zeros of the shape that the settings call for. */
static const Logical *expected_tensor(Conversion *conversion, const CanonicalRule *rule)
{
    Facts *facts = &conversion->facts;
    Shape shape;
    if (!object_shape(facts_evaluate(facts, rule->shape), &shape) || !shape.axes || !shape_elements(&shape))
        refuse(
            "%s: its sizes give %s no possible shape; check its configuration, config=, heads= and kv_heads=",
            conversion->source->label, rule->name);
    if (rule->cut.is_vocab)
        shape.size[0] = MAX(shape.size[0], conversion->padded_rows);
    return logical_zeros(facts->arena, FLOAT32, &shape);
}

static void expect(Conversion *conversion, const CanonicalRule *rule, const char *name, const Logical *tensor)
{
    /* A user's "parts" come first. */
    if (map_get(&conversion->canonical->by_name, name))
        return;
    Param *param = model_add(conversion->of_params, conversion->canonical,
                             arena_strdup(conversion->of_params, name), &conversion->source->label, 1);
    param->value.whole = tensor;
    param->cut = rule_cut(&rule->cut, &conversion->facts, name, &tensor->shape);
}

static int64_t count_experts(Conversion *conversion, int64_t layers)
{
    enum { MOST_EXPERTS = 1 << 18 };
    int64_t experts = facts_count(&conversion->facts, "experts");
    if (experts * layers > MOST_EXPERTS)
        refuse("%s has %" PRId64 " experts in %" PRId64
               " layers, and ckptfs converts at most %d in all; check its configuration",
               conversion->source->label, experts, layers, MOST_EXPERTS);
    return experts;
}

static void expect_run(Conversion *conversion, const CanonicalRule *rules, size_t count, int64_t layers)
{
    Facts *facts = &conversion->facts;
    Arena *scratch = arena_child(facts->arena);
    const Logical **expected = NEW_ARRAY(facts->arena, const Logical *, count);
    for (int64_t layer = 0; layer < layers; layer++) {
        for (size_t i = 0; i < count; i++) {
            const CanonicalRule *rule = &rules[i];
            if (rule->condition && !value_is_true(facts_evaluate_in_layer(facts, rule->condition, layer)))
                continue;
            expected[i] = expected[i] ? expected[i] : expected_tensor(conversion, rule);
            int64_t experts = strstr(rule->name, "{expert}") ? count_experts(conversion, layers) : 1;
            for (int64_t expert = 0; expert < experts; expert++) {
                Match numbers = {.name = rule->name};
                match_add_number(scratch, &numbers, "{layer}", layer);
                match_add_number(scratch, &numbers, "{expert}", expert);
                expect(conversion, rule, pattern_fill(scratch, rule->name, &numbers), expected[i]);
            }
            arena_clear(scratch);
        }
    }
}

static bool is_in_layers(const CanonicalRule *rule)
{
    return strchr(rule->name, '{');
}

/* Adjacent rules with a {layer} are repeated together, which keeps each layer's tensors together. */
static void expect_tensors(Conversion *conversion)
{
    const Model *source = conversion->source;
    int64_t layers = facts_count(&conversion->facts, "num_layers");
    if (architecture_setting(&source->family->architecture, "mtp_layers"))
        layers += facts_count(&conversion->facts, "mtp_layers");
    if ((size_t)layers > source->params.count)
        refuse("%s has too few tensors for its %" PRId64 " layers", source->label, layers);
    const CanonicalRule *rules = source->family->architecture.tensors.items;
    size_t count = source->family->architecture.tensors.count;
    for (size_t first = 0, end; first < count; first = end) {
        for (end = first + 1; end < count && is_in_layers(&rules[end]) == is_in_layers(&rules[first]);)
            end++;
        expect_run(conversion, rules + first, end - first, is_in_layers(&rules[first]) ? layers : 1);
    }
}

static const Model *read_tensors(Conversion *conversion)
{
    const Model *source = conversion->source;
    expect_tensors(conversion);
    const Param *unnamed =
        names_split(&source->family->names, &conversion->facts, source, conversion->canonical);
    if (unnamed)
        refuse("%s of %s has no counterpart under as=%s; if it is no weight, say so in rules=FILE with "
               "{\"convert\": {\"names\": [{\"name\": \"%s\", \"holds\": []}]}}",
               unnamed->name, unnamed->files[0], conversion->as, unnamed->name);
    FOR_EACH(param, conversion->canonical->params)
        if (!(*param)->value.pieces)
            refuse("%s has no tensor for the model's %s, which as=%s needs; restore the missing files, or "
                   "fix its configuration",
                   source->label, (*param)->name, conversion->as);
    return conversion->canonical;
}

static Conversion begin(Arena *arena, const Model *source, const char *as, Doubts *doubts)
{
    if (source->sizes.mp > 1)
        model_require_cuts(arena, source);
    if (!family_has_name_map(source->family))
        refuse("%s cannot be presented as=%s: the family %s has no name map; write one under \"convert\" in "
               "rules=FILE",
               source->label, as, source->family->name);
    Model *canonical = NEW(arena, Model);
    *canonical = model_new(arena, source->label, source->options);
    canonical->family = source->family;
    canonical->state_is_inferred = source->state_is_inferred;
    canonical->evidence.supplied = source->evidence.supplied;
    canonical->settings = object_container(arena, OBJECT_DICT);
    Conversion conversion = {
        .source = source, .canonical = canonical, .of_params = arena, .as = as, .doubts = doubts};
    settings_find_facts(arena, &conversion);
    facts_give(&conversion.facts, "$as", object_string(arena, as));
    return conversion;
}

/* An optimizer that keeps none updates the weights themselves. */
static void add_masters(Arena *arena, const Model *canonical)
{
    FOR_EACH(param, canonical->params) {
        const Logical *weights = (*param)->value.whole;
        if (!(*param)->state.count || param_state(*param, NULL))
            continue;
        weights = dtype_is_computable(weights->dtype) ? logical_as_type(arena, weights, FLOAT32) : weights;
        param_add_state(arena, *param, (State){.value = on_one_rank(arena, weights)});
    }
}

const Model *pass_canonical(Arena *arena, Arena *scratch, const Model *source, const View *view,
                            Doubts *doubts)
{
    Conversion conversion = begin(arena, source, view->as, doubts);
    conversion.of_params = scratch;
    conversion.padded_rows = view->drop_optimizer ? 0 : model_vocabulary_rows(source);
    allow_list_check(&conversion);
    settings_read(&conversion);
    add_masters(arena, read_tensors(&conversion));
    return conversion.canonical;
}

void check_complete(Arena *arena, const Model *source)
{
    Conversion conversion = begin(arena, source, "hf", NEW(arena, Doubts));
    expect_tensors(&conversion);
    Model named = *source;
    model_clear(&named);
    FOR_EACH(param, source->params)
        FOR_EACH(rule, source->family->names)
            if (rule->name && pattern_match(rule->name, (*param)->name, NULL)) {
                PUSH(arena, named.params, *param);
                map_set(arena, &named.by_name, (*param)->name, *param);
                break;
            }
    const Param *surplus =
        names_split(&source->family->names, &conversion.facts, &named, conversion.canonical);
    if (surplus)
        refuse("%s has %s, which its config.json does not call for; give the right one with config=PATH",
               source->label, surplus->name);
    bool has_head = value_is_true(facts_get(&conversion.facts, "$has_language_head"));
    FOR_EACH(param, conversion.canonical->params)
        if (!(*param)->value.pieces && (has_head || !(*param)->cut->is_vocab || (*param)->index == 0))
            refuse("%s has no tensor for the %s of the model that its config.json describes, so transformers "
                   "would use random values; restore the missing files, or give the right config=PATH",
                   source->label, (*param)->name);
}

const Model *pass_canonical_tensors(Arena *arena, const Model *source, const char *as)
{
    Conversion conversion = begin(arena, source, as, NEW(arena, Doubts));
    return read_tensors(&conversion);
}
