#include "reshard/rules/parser.h"

#include <stdarg.h>
#include <stdio.h>

#include "reshard/base/pattern.h"

/* What is parsed once for a value of a rules file, however many families read it. */
typedef struct {
    const char *place;
    const Expr *expr;   /* once it has been read as one */
    Strings neighbours; /* the files that `expr` reads */
} ParsedValue;

static ParsedValue *parsed_value(const Parser *parser, const Object *value)
{
    ParsedValue *parsed = map_get_at(parser->file->parsed, value);
    if (!parsed) {
        parsed = NEW(parser->arena, ParsedValue);
        parsed->place =
            arena_printf(parser->arena, "%s:%u", parser->file->name, value->line ? value->line : 1);
        map_set_at(parser->arena, parser->file->parsed, value, parsed);
    }
    return parsed;
}

const char *parser_place(const Parser *parser, const Object *value)
{
    return parsed_value(parser, value)->place;
}

void parser_refuse(const Parser *parser, const Object *value, const char *format, ...)
{
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    refuse("%s: %s", parser_place(parser, value), text);
}

/* Stands for an object or a list that a file leaves out. */
static const Object empty = {.kind = OBJECT_DICT};

const Object *read_object(const Parser *parser, const Object *value, const char *keys)
{
    if (!value)
        return &empty;
    if (value->kind != OBJECT_DICT)
        parser_refuse(parser, value, "expected an object, {...}");
    FOR_EACH(member, value->members)
        if (keys && !is_among(object_text(member->key), keys))
            parser_refuse(parser, member->value, "unknown key \"%s\"; the keys here are: %s",
                          object_text(member->key), keys);
    return value;
}

const Object *read_list(const Parser *parser, const Object *value)
{
    if (value && value->kind != OBJECT_LIST)
        parser_refuse(parser, value, "expected a list, [...]");
    return value ? value : &empty;
}

Object *read_member(const Parser *parser, const Object *object, const char *key)
{
    Object *member = object_get(object, key);
    if (!member)
        parser_refuse(parser, object, "\"%s\" is missing", key);
    return member;
}

const char *read_text(const Parser *parser, const Object *value)
{
    if (!object_text(value))
        parser_refuse(parser, value, "expected a string");
    return object_text(value);
}

const char *read_pattern(const Parser *parser, const Object *value)
{
    const char *pattern = read_text(parser, value);
    if (pattern_problem(pattern))
        parser_refuse(parser, value, "\"%s\" is not a pattern: %s", pattern, pattern_problem(pattern));
    return pattern;
}

static void note_use(Parser *parser, const char *fact, const char *place)
{
    PUSH(parser->arena, *parser->uses, (FactUse){fact, place});
    map_set(parser->arena, parser->file->mentions, fact, (void *)place);
}

const char *read_fact(Parser *parser, const Object *value)
{
    note_use(parser, read_text(parser, value), parser_place(parser, value));
    return object_text(value);
}

bool read_flag(const Parser *parser, const Object *value)
{
    if (value && value->kind != OBJECT_BOOL)
        parser_refuse(parser, value, "expected true or false");
    return value && value->integer;
}

int read_choice(const Parser *parser, const Object *value, const char *const *choices)
{
    Buffer known = {0};
    for (int i = 0; choices[i]; i++) {
        if (!value || !strcmp(choices[i], read_text(parser, value)))
            return i;
        buffer_printf(parser->arena, &known, " %s", choices[i]);
    }
    parser_refuse(parser, value, "\"%s\" is not one of:%s", object_text(value), known.items);
}

static void check_names(Parser *parser, const Expr *expr, ParsedValue *parsed)
{
    if (expr->kind == EXPR_FACT)
        note_use(parser, expr->name, parsed->place);
    if (expr->kind == EXPR_CALL)
        facts_check_call(parser->arena, expr, parsed->place, &parsed->neighbours, parser->file->read_keys);
    FOR_EACH(operand, expr->operands)
        check_names(parser, *operand, parsed);
}

const Expr *read_expr(Parser *parser, Object *value)
{
    if (!object_text(value))
        return value ? expr_constant(parser->arena, value) : NULL;
    ParsedValue *parsed = parsed_value(parser, value);
    if (!parsed->expr) {
        parsed->expr = expr_parse(parser->arena, object_text(value), parsed->place);
        check_names(parser, parsed->expr, parsed);
    }
    FOR_EACH(path, parsed->neighbours)
        PUSH(parser->arena, parser->family->neighbours, *path);
    return parsed->expr;
}

static void read_one_or_more(const Parser *parser, const Object *value, Strings *texts,
                             const char *(*read)(const Parser *, const Object *))
{
    if (value && value->kind != OBJECT_LIST)
        PUSH(parser->arena, *texts, read(parser, value));
    else
        FOR_EACH(item, read_list(parser, value)->items)
            PUSH(parser->arena, *texts, read(parser, *item));
}

void read_texts(const Parser *parser, const Object *value, Strings *texts)
{
    read_one_or_more(parser, value, texts, read_text);
}

void read_patterns(const Parser *parser, const Object *value, Strings *patterns)
{
    read_one_or_more(parser, value, patterns, read_pattern);
}

void read_assignments(Parser *parser, const Object *value, Assignments *assignments)
{
    Map assigned = {0};
    FOR_EACH(earlier, *assignments)
        map_set(parser->arena, &assigned, earlier->path, assignments);
    FOR_EACH(member, read_object(parser, value, NULL)->members) {
        Assignment assignment = {object_text(member->key), read_expr(parser, member->value)};
        if (!map_get(&assigned, assignment.path))
            PUSH(parser->arena, *assignments, assignment);
    }
}

/* A list of {"that": ..., "else": ...}. */
void section_checks(Parser *parser, Object *value, void *field)
{
    Checks *checks = field;
    FOR_EACH(item, read_list(parser, value)->items) {
        read_object(parser, *item, checks == &parser->family->doubts ? "that else unless" : "that else");
        const Object *unless = object_get(*item, "unless");
        Check check = {read_expr(parser, read_member(parser, *item, "that")),
                       read_text(parser, read_member(parser, *item, "else")),
                       unless ? read_text(parser, unless) : NULL};
        PUSH(parser->arena, *checks, check);
    }
}

static ConfigRewrite *config_named(Parser *parser, ConfigRewrites *configs, const char *file)
{
    FOR_EACH(config, *configs)
        if (!strcmp(config->file, file))
            return config;
    PUSH(parser->arena, parser->family->neighbours, file);
    PUSH(parser->arena, *configs, (ConfigRewrite){.file = file});
    return &configs->items[configs->count - 1];
}

void section_configs(Parser *parser, Object *value, void *configs)
{
    FOR_EACH(member, read_object(parser, value, NULL)->members) {
        Strings files = {0};
        pattern_choices(parser->arena, object_text(member->key), &files);
        FOR_EACH(file, files)
            read_assignments(parser, member->value, &config_named(parser, configs, *file)->assignments);
    }
}

void define_fact(Parser *parser, const char *name, const Expr *expr)
{
    if (!map_get(&parser->family->facts, name))
        map_set(parser->arena, &parser->family->facts, name, (void *)expr);
    map_set(parser->arena, parser->defined, name, parser->family);
}

void read_section(Parser *parser, const Object *json, const Section *section)
{
    Object *value = section->read ? object_get(json, section->key) : NULL;
    if (value)
        section->read(parser, value, (char *)parser->family + section->field);
}

void read_sections(Parser *parser, const Object *json, const Section *sections)
{
    /* A file is read for many families, and checked once. */
    if (!map_get_at(parser->file->parsed, json)) {
        Buffer keys = {0};
        for (const Section *section = sections; section->key; section++)
            buffer_printf(parser->arena, &keys, "%s%s", keys.count ? " " : "", section->key);
        parsed_value(parser, read_object(parser, json, keys.items));
    }
    for (const Section *section = sections; parser->family && section->key; section++)
        read_section(parser, json, section);
}
