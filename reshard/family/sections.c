/* The top-level sections of a rules file. A family's own file is read before those it extends, so a list
 * appends and a single value keeps the first. */
#include <stddef.h>

#include "reshard/family/pattern.h"
#include "reshard/family/reader.h"

static void section_text(Reader *reader, Object *value, void *field)
{
    const char **text = field;
    if (!*text)
        *text = read_text(reader, value);
}

static void section_flag(Reader *reader, Object *value, void *field)
{
    *(bool *)field |= read_flag(reader, value);
}

static void section_texts(Reader *reader, Object *value, void *field)
{
    read_texts(reader, value, field);
}

static void section_patterns(Reader *reader, Object *value, void *field)
{
    read_patterns(reader, value, field);
}

/* For a list that replaces the inherited one. */
static void section_own_patterns(Reader *reader, Object *value, void *field)
{
    Strings *patterns = field;
    if (!patterns->items) {
        patterns->items = NEW(reader->arena, const char *);
        read_patterns(reader, value, patterns);
    }
}

static void section_facts(Reader *reader, Object *value, void *field)
{
    FOR_EACH(member, read_object(reader, value, NULL)->members)
        if (!map_get(field, object_text(member->key)))
            map_set(reader->arena, field, object_text(member->key), (void *)read_expr(reader, member->value));
}

static void section_checks(Reader *reader, Object *value, void *field)
{
    read_checks(reader, value, field);
}

static void read_cut(Reader *reader, const Object *json, Rule *rule)
{
    rule->is_vocab = read_flag(reader, object_get(json, "vocab"));
    if (object_get(json, "unit"))
        rule->unit = read_fact(reader, object_get(json, "unit"));
    if (object_get(json, "sections"))
        FOR_EACH(section, read_list(reader, object_get(json, "sections"))->items)
            PUSH(reader->arena, rule->sections, read_expr(reader, *section));

    if (!rule->axis && (rule->is_vocab || rule->unit || rule->sections.count))
        reader_refuse(reader, json, "\"vocab\", \"unit\" and \"sections\" need an \"axis\"");
    if (rule->is_vocab && rule->sections.count)
        reader_refuse(reader, json, "a vocabulary has no \"sections\"");
    if (rule->sections.count > MAX_SECTIONS)
        reader_refuse(reader, json, "a tensor has at most %d sections", MAX_SECTIONS);
}

static void section_tensors(Reader *reader, Object *value, void *field)
{
    static const char *const copies[] = {"equal", "sum", "own", NULL};
    (void)field;
    FOR_EACH(item, read_list(reader, value)->items) {
        const Object *json = read_object(reader, *item, "match if axis sections unit vocab copies about");
        Rule rule = {.place = reader_place(reader, json)};
        read_patterns(reader, read_member(reader, json, "match"), &rule.patterns);
        rule.condition = read_expr(reader, object_get(json, "if"));
        rule.axis = read_expr(reader, object_get(json, "axis"));
        rule.copies = (Copies)read_choice(reader, object_get(json, "copies"), copies);
        if (!rule.axis == !object_get(json, "copies"))
            reader_refuse(reader, json, "a rule has either an \"axis\" to cut or \"copies\"");
        read_cut(reader, json, &rule);
        PUSH(reader->arena, reader->family->rules, rule);
    }
}

static void section_optimizer_groups(Reader *reader, Object *value, void *field)
{
    (void)field;
    if (reader->family->optimizer_groups.count)
        return;
    FOR_EACH(item, read_list(reader, value)->items) {
        Strings patterns = {0};
        read_patterns(reader, *item, &patterns);
        PUSH(reader->arena, reader->family->optimizer_groups, patterns);
    }
}

static void section_assignments(Reader *reader, Object *value, void *field)
{
    read_assignments(reader, value, field);
}

static void section_configs(Reader *reader, Object *value, void *field)
{
    read_configs(reader, value, field);
}

static void section_trainer_state(Reader *reader, Object *value, void *field)
{
    TrainerState *files = field;
    if (files->ranks)
        return;
    read_object(reader, value, "ranks alone");
    files->ranks = read_pattern(reader, read_member(reader, value, "ranks"));
    if (!strstr(files->ranks, "{rank"))
        reader_refuse(reader, value, "\"ranks\" needs {rank} in its pattern");
    if (object_get(value, "alone"))
        files->alone = read_pattern(reader, object_get(value, "alone"));
}

#define FIELD(name) offsetof(Family, name)

/* Those with no function are the catalog's, or for people. */
static const struct {
    const char *key;
    void (*read)(Reader *reader, Object *value, void *field);
    size_t field;
} sections[] = {
    {"family", NULL, 0},
    {"about", NULL, 0},
    {"extends", NULL, 0},
    {"detect", NULL, 0},
    {"layout", section_text, FIELD(layout)},
    {"shards", section_own_patterns, FIELD(shards)},
    {"weights", section_own_patterns, FIELD(weights)},
    {"parts", section_own_patterns, FIELD(parts)},
    {"trainer_state", section_trainer_state, FIELD(trainer_state)},
    {"opaque_optimizer", section_patterns, FIELD(opaque_optimizer)},
    {"hide", section_patterns, FIELD(hidden)},
    {"facts", section_facts, FIELD(facts)},
    {"require", section_checks, FIELD(require)},
    {"limits", section_checks, FIELD(limits)},
    {"notices", section_checks, FIELD(notices)},
    {"tensors", section_tensors, 0},
    {"same", section_texts, FIELD(same)},
    {"private", section_patterns, FIELD(private_state)},
    {"optimizer_keys", section_texts, FIELD(optimizer_keys)},
    {"optimizer_groups", section_optimizer_groups, 0},
    {"halve_first_group", section_flag, FIELD(halves_first_group)},
    {"untrained", section_patterns, FIELD(untrained)},
    {"rewrite", section_assignments, FIELD(rewrites)},
    {"configs", section_configs, FIELD(configs)},
    {"convert", read_conversion, FIELD(conversion)},
    {"torch_dist", read_torch_dist, FIELD(torch_dist)},
    {"layers", section_patterns, FIELD(layers)},
    {"experts", section_patterns, FIELD(experts)},
    {"first_stage", section_patterns, FIELD(first_stage)},
    {"last_stage", section_patterns, FIELD(last_stage)},
    {"tied_head", section_text, FIELD(tied_head)},
    {"tied_to", section_text, FIELD(tied_to)},
    {"rewrite_stages", section_assignments, FIELD(stage_rewrites)},
    {"quant_int8", section_own_patterns, FIELD(quant_int8)},
    {"quant_rows", section_own_patterns, FIELD(quant_rows)},
};

void check_sections(const Reader *reader)
{
    Buffer keys = {0};
    for (size_t i = 0; i < COUNT_OF(sections); i++)
        buffer_printf(reader->arena, &keys, "%s%s", i ? " " : "", sections[i].key);
    read_object(reader, reader->file->root, keys.items);
}

void read_sections(Reader *reader)
{
    for (size_t i = 0; i < COUNT_OF(sections); i++) {
        Object *value = object_get(reader->file->root, sections[i].key);
        if (value && sections[i].read)
            sections[i].read(reader, value, (char *)reader->family + sections[i].field);
    }
}
