/* Reading name maps: "names" under "convert", and the lists of "torch_dist". */
#include "reshard/rules/parser.h"

static const char *optional_pattern(const Parser *parser, const Object *value)
{
    return object_is_none(value) ? NULL : read_pattern(parser, value);
}

static int64_t read_rows(const Parser *parser, const Object *value)
{
    int64_t rows = 0;
    if (value && (!object_integer(value, &rows) || rows < 0 || rows > INT32_MAX))
        parser_refuse(parser, value, "this must be a number of rows");
    return rows;
}

static void read_holds(const Parser *parser, const Object *value, NameRule *rule)
{
    read_patterns(parser, value, &rule->holds);
    if (rule->holds.count > MAX_FUSED)
        parser_refuse(parser, value, "a tensor holds at most %d others", MAX_FUSED);
}

void section_names(Parser *parser, Object *value, void *field)
{
    FOR_EACH(item, read_list(parser, value)->items) {
        const Object *json = read_object(parser, *item,
                                         "name holds if groups blank transposed rotary_pairs stacked "
                                         "lead_rows extra_layer read_only copy beside about");
        NameRule rule = {.place = parser_place(parser, json),
                         .name = read_pattern(parser, read_member(parser, json, "name")),
                         .condition = read_expr(parser, object_get(json, "if")),
                         .groups = read_expr(parser, object_get(json, "groups")),
                         .transposed = read_flag(parser, object_get(json, "transposed")),
                         .rotary_pairs = read_flag(parser, object_get(json, "rotary_pairs")),
                         .is_stacked = read_flag(parser, object_get(json, "stacked")),
                         .lead_rows = read_rows(parser, object_get(json, "lead_rows")),
                         .is_extra_layer = read_flag(parser, object_get(json, "extra_layer")),
                         .beside = optional_pattern(parser, object_get(json, "beside")),
                         .read_only = read_flag(parser, object_get(json, "read_only")),
                         .is_copy = read_flag(parser, object_get(json, "copy")),
                         .blank = optional_pattern(parser, object_get(json, "blank"))};
        read_holds(parser, read_member(parser, json, "holds"), &rule);
        if ((rule.is_extra_layer || rule.beside) && rule.holds.count != 1)
            parser_refuse(parser, json, "an entry with \"extra_layer\" or \"beside\" holds one tensor");
        PUSH(parser->arena, *(NameMap *)field, rule);
    }
}

/* ---- "torch_dist": `to` holds `from` ---- */

static NameRule read_from_to(Parser *parser, const Object *item, const char *keys, size_t most_held)
{
    const Object *json = read_object(parser, item, keys);
    NameRule rule = {.place = parser_place(parser, json),
                     .name = optional_pattern(parser, read_member(parser, json, "to")),
                     .condition = read_expr(parser, object_get(json, "if")),
                     .without = optional_pattern(parser, object_get(json, "without"))};
    read_holds(parser, read_member(parser, json, "from"), &rule);
    if (!rule.holds.count)
        parser_refuse(parser, json, "\"from\" needs a pattern");
    if (rule.holds.count > most_held)
        parser_refuse(parser, json, "only under \"model\" may \"from\" have several patterns");
    return rule;
}

static NameRule read_kept(Parser *parser, const Object *item, const char *keys, size_t most_held)
{
    NameRule rule = read_from_to(parser, item, keys, most_held);
    if (!rule.name)
        parser_refuse(parser, item, "only under \"view\" and \"keys\" may \"to\" be null");
    return rule;
}

/* Here it is `from` that holds `to`, once for each item of its first axis. */
static void section_stacks(Parser *parser, Object *value, void *field)
{
    NameMap *stacks = field;
    FOR_EACH(item, read_list(parser, value)->items) {
        NameRule rule = read_kept(parser, *item, "from to about", 1);
        const char *stack = rule.holds.items[0];
        if (!*stack || stack[strlen(stack) - 1] != '*' || stacks->count == MAX_AXES)
            parser_refuse(parser, *item, "there are at most %d stacks, and the \"from\" of each ends in *",
                          MAX_AXES);
        rule.holds.items[0] = rule.name;
        rule.name = stack;
        PUSH(parser->arena, *stacks, rule);
    }
}

static void section_model(Parser *parser, Object *value, void *field)
{
    FOR_EACH(item, read_list(parser, value)->items)
        PUSH(parser->arena, *(NameMap *)field, read_kept(parser, *item, "from to without about", MAX_FUSED));
}

static void section_blanks(Parser *parser, Object *value, void *field)
{
    FOR_EACH(item, read_list(parser, value)->items) {
        NameRule rule = read_kept(parser, *item, "from to about", 1);
        rule.is_blank = true;
        PUSH(parser->arena, *(NameMap *)field, rule);
    }
}

static void section_view(Parser *parser, Object *value, void *field)
{
    FOR_EACH(item, read_list(parser, value)->items)
        PUSH(parser->arena, *(NameMap *)field, read_from_to(parser, *item, "from to if without about", 1));
}

static void section_modules(Parser *parser, Object *value, void *field)
{
    FOR_EACH(item, read_list(parser, value)->items)
        PUSH(parser->arena, *(NameMap *)field, read_kept(parser, *item, "from to about", 1));
}

/* An entry is a pattern, or has one as `match` beside a condition. */
static void section_order(Parser *parser, Object *value, void *field)
{
    FOR_EACH(item, read_list(parser, value)->items) {
        const Object *json = object_text(*item) ? NULL : read_object(parser, *item, "match if about");
        NameRule rule = {.name = read_pattern(parser, json ? read_member(parser, json, "match") : *item),
                         .condition = read_expr(parser, object_get(json, "if"))};
        PUSH(parser->arena, *(NameMap *)field, rule);
    }
}

void section_torch_dist(Parser *parser, Object *value, void *field)
{
    static const Section sections[] = {
        {"stacks", section_stacks, FIELD(torch_dist.stacks)},
        {"model", section_model, FIELD(torch_dist.model)},
        {"blanks", section_blanks, FIELD(torch_dist.model)},
        {"view", section_view, FIELD(torch_dist.view)},
        {"modules", section_modules, FIELD(torch_dist.modules)},
        {"keys", section_view, FIELD(torch_dist.keys)},
        {"objects", section_modules, FIELD(torch_dist.objects)},
        {"order", section_order, FIELD(torch_dist.order)},
        {"layer_order", section_order, FIELD(torch_dist.layer_order)},
        {"args", section_assignments, FIELD(torch_dist.args)},
        {"run_config", section_assignments, FIELD(torch_dist.run_config)},
        {"rewrite_run_config", section_assignments, FIELD(torch_dist.config_rewrites)},
        {0},
    };
    (void)field;
    read_sections(parser, value, sections);
}
