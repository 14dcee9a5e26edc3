/* The top-level sections of a family's file. */
#include <stddef.h>

#include "reshard/base/pattern.h"
#include "reshard/rules/parser.h"

void section_text(Parser *parser, Object *value, void *field)
{
    const char **text = field;
    if (!*text)
        *text = read_text(parser, value);
}

void section_flag(Parser *parser, Object *value, void *field)
{
    *(bool *)field |= read_flag(parser, value);
}

void section_texts(Parser *parser, Object *value, void *field)
{
    read_texts(parser, value, field);
}

void section_patterns(Parser *parser, Object *value, void *field)
{
    read_patterns(parser, value, field);
}

/* For a list that replaces the inherited one. */
static void section_own_patterns(Parser *parser, Object *value, void *field)
{
    Strings *patterns = field;
    if (!patterns->items) {
        patterns->items = NEW(parser->arena, const char *);
        read_patterns(parser, value, patterns);
    }
}

void section_facts(Parser *parser, Object *value, void *field)
{
    (void)field;
    FOR_EACH(member, read_object(parser, value, NULL)->members)
        define_fact(parser, object_text(member->key), read_expr(parser, member->value));
}

Rule read_rule(Parser *parser, const Object *json)
{
    static const char *const copies[] = {"equal", "sum", "own", NULL};
    Rule rule = {.place = parser_place(parser, json),
                 .axis = read_expr(parser, object_get(json, "axis")),
                 .copies = (Copies)read_choice(parser, object_get(json, "copies"), copies),
                 .is_users = parser->file->is_users};
    if (!rule.axis == !object_get(json, "copies"))
        parser_refuse(parser, json, "a rule has either an \"axis\" to cut or \"copies\"");
    rule.vocab_axis = read_expr(parser, object_get(json, "vocab_axis"));
    rule.is_vocab = read_flag(parser, object_get(json, "vocab")) || rule.vocab_axis;
    if (object_get(json, "unit"))
        rule.unit = read_fact(parser, object_get(json, "unit"));
    FOR_EACH(section, read_list(parser, object_get(json, "sections"))->items)
        PUSH(parser->arena, rule.sections, read_expr(parser, *section));

    if (!rule.axis && (rule.is_vocab || rule.unit || rule.sections.count))
        parser_refuse(parser, json, "\"vocab\", \"unit\" and \"sections\" need an \"axis\"");
    if (rule.is_vocab && rule.sections.count)
        parser_refuse(parser, json, "a vocabulary has no \"sections\"");
    if (rule.sections.count > MAX_SECTIONS)
        parser_refuse(parser, json, "a tensor has at most %d sections", MAX_SECTIONS);
    return rule;
}

static void read_shape(Parser *parser, const Object *sizes, Rule *rule)
{
    FOR_EACH(size, read_list(parser, sizes)->items)
        PUSH(parser->arena, rule->shape, read_expr(parser, *size));
    if (rule->shape.count > MAX_AXES)
        parser_refuse(parser, sizes, "a tensor has at most %d axes", MAX_AXES);
}

void section_tensors(Parser *parser, Object *value, void *field)
{
    (void)field;
    FOR_EACH(item, read_list(parser, value)->items) {
        const Object *json =
            read_object(parser, *item, "match if axis sections unit vocab vocab_axis shape copies about");
        Rule rule = read_rule(parser, json);
        read_patterns(parser, read_member(parser, json, "match"), &rule.patterns);
        rule.condition = read_expr(parser, object_get(json, "if"));
        read_shape(parser, object_get(json, "shape"), &rule);
        PUSH(parser->arena, parser->family->rules, rule);
    }
}

static void section_optimizer_groups(Parser *parser, Object *value, void *field)
{
    (void)field;
    if (parser->family->optimizer_groups.count)
        return;
    FOR_EACH(item, read_list(parser, value)->items) {
        Strings patterns = {0};
        read_patterns(parser, *item, &patterns);
        PUSH(parser->arena, parser->family->optimizer_groups, patterns);
    }
}

void section_assignments(Parser *parser, Object *value, void *field)
{
    read_assignments(parser, value, field);
}

static void section_trainer_state(Parser *parser, Object *value, void *field)
{
    TrainerState *files = field;
    if (files->ranks)
        return;
    read_object(parser, value, "ranks alone");
    files->ranks = read_pattern(parser, read_member(parser, value, "ranks"));
    if (!strstr(files->ranks, "{rank"))
        parser_refuse(parser, value, "\"ranks\" needs {rank} in its pattern");
    if (object_get(value, "alone"))
        files->alone = read_pattern(parser, object_get(value, "alone"));
}

enum { OUTLINE_SECTIONS = 5 }; /* the first */

const Section family_sections[] = {
    {"layout", section_text, FIELD(layout)},
    {"shards", section_own_patterns, FIELD(shards)},
    {"weights", section_own_patterns, FIELD(weights)},
    {"parts", section_own_patterns, FIELD(weight_files)},
    {"configs", section_configs, FIELD(configs)},
    {"family", NULL, 0},
    {"about", NULL, 0},
    {"extends", NULL, 0},
    {"detect", NULL, 0},
    {"architecture", NULL, 0},
    {"framework", NULL, 0},
    {"trainer_state", section_trainer_state, FIELD(trainer_state)},
    {"opaque_optimizer", section_patterns, FIELD(opaque_optimizer)},
    {"hide", section_patterns, FIELD(hidden)},
    {"facts", section_facts, 0},
    {"require", section_checks, FIELD(require)},
    {"limits", section_checks, FIELD(limits)},
    {"notices", section_checks, FIELD(notices)},
    {"doubts", section_checks, FIELD(doubts)},
    {"tensors", section_tensors, 0},
    {"same", section_texts, FIELD(same)},
    {"private", section_patterns, FIELD(private_state)},
    {"optimizer_keys", section_texts, FIELD(optimizer_keys)},
    {"optimizer_groups", section_optimizer_groups, 0},
    {"halve_first_group", section_flag, FIELD(halves_first_group)},
    {"untrained", section_patterns, FIELD(untrained)},
    {"flags", section_assignments, FIELD(flags)},
    {"rewrite", section_assignments, FIELD(rewrites)},
    {"convert", section_convert, 0},
    {"torch_dist", section_torch_dist, 0},
    {"layers", section_patterns, FIELD(layers)},
    {"experts", section_patterns, FIELD(experts)},
    {"first_stage", section_patterns, FIELD(first_stage)},
    {"last_stage", section_patterns, FIELD(last_stage)},
    {"tied_head", section_text, FIELD(tied_head)},
    {"tied_to", section_text, FIELD(tied_to)},
    {"rewrite_stages", section_assignments, FIELD(stage_rewrites)},
    {"quant_int8", section_own_patterns, FIELD(quant_int8)},
    {"quant_rows", section_own_patterns, FIELD(quant_rows)},
    {"quant_linear", section_own_patterns, FIELD(quant_linear)},
    {"quant_config", section_assignments, FIELD(quant_config)},
    {0},
};

void read_outline(Parser *parser)
{
    for (size_t i = 0; i < OUTLINE_SECTIONS; i++)
        read_section(parser, parser->file->root, &family_sections[i]);
}
