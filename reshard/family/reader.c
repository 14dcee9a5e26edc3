#include "reshard/family/reader.h"

#include <stdarg.h>
#include <stdio.h>

#include "reshard/family/pattern.h"

/* What a value means in any family. */
typedef struct {
    const char *place;
    const Expr *expr;   /* once it has been read as one */
    Strings neighbours; /* the files that `expr` reads */
} Phrase;

static Phrase *phrase_of(const Reader *reader, const Object *value)
{
    Phrase *phrase = map_get_at(reader->file->phrases, value);
    if (!phrase) {
        size_t line = (size_t)map_get_at(&reader->file->lines, value);
        phrase = NEW(reader->arena, Phrase);
        phrase->place = arena_printf(reader->arena, "%s:%zu", reader->file->name, line ? line : 1);
        map_set_at(reader->arena, reader->file->phrases, value, phrase);
    }
    return phrase;
}

const char *reader_place(const Reader *reader, const Object *value)
{
    return phrase_of(reader, value)->place;
}

void reader_refuse(const Reader *reader, const Object *value, const char *format, ...)
{
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    refuse("%s: %s", reader_place(reader, value), text);
}

static bool is_listed(const char *words, const char *word)
{
    for (size_t size; *words; words += size + (words[size] == ' ')) {
        size = strcspn(words, " ");
        if (size == strlen(word) && !strncmp(words, word, size))
            return true;
    }
    return false;
}

const Object *read_object(const Reader *reader, const Object *value, const char *keys)
{
    if (value->kind != OBJECT_DICT)
        reader_refuse(reader, value, "expected an object, {...}");
    FOR_EACH(member, value->members)
        if (keys && !is_listed(keys, object_text(member->key)))
            reader_refuse(reader, member->value, "unknown key \"%s\"; the keys here are: %s",
                          object_text(member->key), keys);
    return value;
}

const Object *read_list(const Reader *reader, const Object *value)
{
    if (value->kind != OBJECT_LIST)
        reader_refuse(reader, value, "expected a list, [...]");
    return value;
}

Object *read_member(const Reader *reader, const Object *object, const char *key)
{
    Object *member = object_get(object, key);
    if (!member)
        reader_refuse(reader, object, "\"%s\" is missing", key);
    return member;
}

const char *read_text(const Reader *reader, const Object *value)
{
    if (!object_text(value))
        reader_refuse(reader, value, "expected a string");
    return object_text(value);
}

const char *read_pattern(const Reader *reader, const Object *value)
{
    const char *pattern = read_text(reader, value);
    if (pattern_problem(pattern))
        reader_refuse(reader, value, "\"%s\" is not a pattern: %s", pattern, pattern_problem(pattern));
    return pattern;
}

const char *read_fact(Reader *reader, const Object *value)
{
    PUSH(reader->arena, *reader->uses, (FactUse){read_text(reader, value), reader_place(reader, value)});
    return object_text(value);
}

bool read_flag(const Reader *reader, const Object *value)
{
    if (value && value->kind != OBJECT_BOOL)
        reader_refuse(reader, value, "expected true or false");
    return value && value->integer;
}

int read_choice(const Reader *reader, const Object *value, const char *const *choices)
{
    Buffer known = {0};
    for (int i = 0; choices[i]; i++) {
        if (!value || !strcmp(choices[i], read_text(reader, value)))
            return i;
        buffer_printf(reader->arena, &known, " %s", choices[i]);
    }
    reader_refuse(reader, value, "\"%s\" is not one of:%s", object_text(value), known.items);
}

static void check_names(Reader *reader, const Expr *expr, Phrase *phrase)
{
    if (expr->kind == EXPR_FACT)
        PUSH(reader->arena, *reader->uses, (FactUse){expr->name, phrase->place});
    if (expr->kind == EXPR_CALL)
        facts_check_call(reader->arena, expr, phrase->place, &phrase->neighbours);
    FOR_EACH(operand, expr->operands)
        check_names(reader, *operand, phrase);
}

const Expr *read_expr(Reader *reader, Object *value)
{
    if (!object_text(value))
        return value ? expr_constant(reader->arena, value) : NULL;
    Phrase *phrase = phrase_of(reader, value);
    if (!phrase->expr) {
        phrase->expr = expr_parse(reader->arena, object_text(value), phrase->place);
        check_names(reader, phrase->expr, phrase);
    }
    FOR_EACH(path, phrase->neighbours)
        PUSH(reader->arena, reader->family->neighbours, *path);
    return phrase->expr;
}

static void read_one_or_more(const Reader *reader, const Object *value, Strings *texts,
                             const char *(*read)(const Reader *, const Object *))
{
    if (value->kind != OBJECT_LIST) {
        PUSH(reader->arena, *texts, read(reader, value));
        return;
    }
    FOR_EACH(item, value->items)
        PUSH(reader->arena, *texts, read(reader, *item));
}

void read_texts(const Reader *reader, const Object *value, Strings *texts)
{
    read_one_or_more(reader, value, texts, read_text);
}

void read_patterns(const Reader *reader, const Object *value, Strings *patterns)
{
    read_one_or_more(reader, value, patterns, read_pattern);
}

void read_assignments(Reader *reader, const Object *value, Assignments *assignments)
{
    Map assigned = {0};
    FOR_EACH(earlier, *assignments)
        map_set(reader->arena, &assigned, earlier->path, assignments);
    FOR_EACH(member, read_object(reader, value, NULL)->members) {
        Assignment assignment = {object_text(member->key), read_expr(reader, member->value)};
        if (!map_get(&assigned, assignment.path))
            PUSH(reader->arena, *assignments, assignment);
    }
}

void read_checks(Reader *reader, const Object *value, Checks *checks)
{
    FOR_EACH(item, read_list(reader, value)->items) {
        read_object(reader, *item, "that else");
        Check check = {read_expr(reader, read_member(reader, *item, "that")),
                       read_text(reader, read_member(reader, *item, "else"))};
        PUSH(reader->arena, *checks, check);
    }
}

static ConfigRewrite *config_named(Reader *reader, ConfigRewrites *configs, const char *file)
{
    FOR_EACH(config, *configs)
        if (!strcmp(config->file, file))
            return config;
    PUSH(reader->arena, reader->family->neighbours, file);
    PUSH(reader->arena, *configs, (ConfigRewrite){.file = file});
    return &configs->items[configs->count - 1];
}

void read_configs(Reader *reader, const Object *value, ConfigRewrites *configs)
{
    FOR_EACH(member, read_object(reader, value, NULL)->members) {
        Strings files = {0};
        pattern_choices(reader->arena, object_text(member->key), &files);
        FOR_EACH(file, files)
            read_assignments(reader, member->value, &config_named(reader, configs, *file)->assignments);
    }
}
