/* Reading the "convert" section. */
#include "reshard/rules/parser.h"

static void section_settings(Parser *parser, Object *value, void *field)
{
    Architecture *architecture = field;
    FOR_EACH(member, read_object(parser, value, NULL)->members)
        PUSH(parser->arena, architecture->settings,
             (SettingRule){read_fact(parser, member->key), read_expr(parser, member->value), false});
}

static void section_canonical_tensors(Parser *parser, Object *value, void *field)
{
    Architecture *architecture = field;
    FOR_EACH(item, read_list(parser, value)->items) {
        const Object *json = read_object(parser, *item, "name if shape vocab");
        CanonicalRule tensor = {.name = read_pattern(parser, read_member(parser, json, "name")),
                                .condition = read_expr(parser, object_get(json, "if")),
                                .shape = read_expr(parser, read_member(parser, json, "shape")),
                                .cut.is_vocab = read_flag(parser, object_get(json, "vocab"))};
        PUSH(parser->arena, architecture->tensors, tensor);
    }
}

KeyList read_key_list(Parser *parser, const Object *json, const char *configuration,
                      const char *read_by_facts)
{
    KeyList list = {.configuration = configuration};
    read_assignments(parser, object_get(json, "only"), &list.only);
    read_texts(parser, object_get(json, read_by_facts), &list.known);
    read_texts(parser, object_get(json, "harmless"), &list.known);
    read_texts(parser, object_get(json, "unknown"), &list.unknown);
    return list;
}

static void section_key_lists(Parser *parser, Object *value, void *field)
{
    AllowList *allowed = field;
    FOR_EACH(item, read_list(parser, value)->items) {
        const Object *json = read_object(parser, *item, "in keys only harmless about");
        const char *configuration = read_text(parser, read_member(parser, json, "in"));
        PUSH(parser->arena, allowed->lists, read_key_list(parser, json, configuration, "keys"));
    }
}

/* Only built-in families are targets, so a user's file may have any of these keys, to no effect. */
static void section_as(Parser *parser, Object *value, void *field)
{
    static const Section sections[] = {
        {"name", section_text, FIELD(target.as)},
        {"if", NULL, 0},
        {"whole", section_flag, FIELD(target.is_whole)},
        {"keeps_names", section_flag, FIELD(target.keeps_names)},
        {"no_settings", section_flag, FIELD(target.lacks_settings)},
        {"keeps_architecture", section_flag, FIELD(target.keeps_architecture)},
        {"dialects", section_texts, FIELD(target.dialects)},
        {"tag", section_text, FIELD(target.tag)},
        {"tracker", section_text, FIELD(target.tracker)},
        {0},
    };
    (void)field;
    read_sections(parser, value, sections);
}

void section_convert(Parser *parser, Object *value, void *field)
{
    static const Section sections[] = {
        {"traits", section_settings, FIELD(architecture)},
        {"parts", section_canonical_tensors, FIELD(architecture)},
        {"names", section_names, FIELD(names)},
        {"require", section_checks, FIELD(allowed.require)},
        {"configurations", section_assignments, FIELD(allowed.configurations)},
        {"settings", section_key_lists, FIELD(allowed)},
        {"unmapped", section_assignments, FIELD(allowed.unmapped)},
        {"stale", section_patterns, FIELD(target.stale)},
        {"as", section_as, 0},
        {"document", section_assignments, FIELD(target.shard)},
        {"files", section_configs, FIELD(target.files)},
        {"tokenizer", section_texts, FIELD(target.tokenizer)},
        {0},
    };
    (void)field;
    read_sections(parser, value, sections);
}
