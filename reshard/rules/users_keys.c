#include "reshard/rules/users_keys.h"

#include "reshard/base/spelling.h"

/* The valid names, and what a message says of any other. */
typedef struct {
    Strings names;
    const char *problem;
} Known;

static void add_keys(Arena *arena, Strings *names, const Object *mapping)
{
    if (mapping && object_is_mapping(mapping))
        FOR_EACH(member, mapping->members)
            PUSH(arena, *names, object_text(member->key));
}

static void add_words(Arena *arena, Strings *names, const char *text, const char *separator)
{
    for (char *rest = arena_strdup(arena, text); rest;)
        PUSH(arena, *names, strsep(&rest, separator));
}

static void check_name(const Parser *parser, const Object *place, const char *name, const Known *known)
{
    if (strings_contain(&known->names, name))
        return;
    const char *nearest = "";
    FOR_EACH(other, known->names)
        if (edit_distance(name, *other) < edit_distance(name, nearest) || !*nearest)
            nearest = *other;
    parser_refuse(parser, place, "\"%s\" %s; the nearest is \"%s\"", name, known->problem, nearest);
}

/* A word with `*` is not checked, since it stands for keys that only a checkpoint lists. */
static void check_words(const Parser *parser, const Object *value, const Known *known)
{
    Strings lines = {0};
    Strings words = {0};
    read_texts(parser, value, &lines);
    FOR_EACH(line, lines)
        add_words(parser->arena, &words, *line, " ");
    FOR_EACH(word, words)
        if (**word && !strchr(*word, '*'))
            check_name(parser, value, *word, known);
}

void users_keys_check(const Parser *parser, const RulesFiles *others)
{
    Arena *arena = parser->arena;
    Known paths = {.problem = "is not read by any fact or by \"keys\", so its default would not apply"};
    Known steps = {
        .problem = "is not read by any fact; if it does not affect the output, list it under \"harmless\""};
    Known configurations = {.problem = "is not among the \"configurations\""};
    for (size_t i = 0; i <= others->count; i++) {
        const RulesFile *file = i ? others->items[i - 1] : parser->file;
        FOR_EACH(path, *file->read_keys) {
            PUSH(arena, paths.names, *path);
            add_words(arena, &steps.names, *path, ".");
        }
        FOR_EACH(section, file->root->members) {
            add_keys(arena, &configurations.names, object_get(section->value, "configurations"));
            add_keys(arena, &paths.names, file->is_architecture ? object_get(section->value, "keys") : NULL);
        }
    }

    const Object *root = parser->file->root;
    FOR_EACH(section, root->members) {
        if (!parser->file->is_architecture || !is_among(object_text(section->key), parser->frameworks))
            continue;
        FOR_EACH(member, read_object(parser, object_get(section->value, "absent"), NULL)->members)
            check_name(parser, member->value, object_text(member->key), &paths);
        check_words(parser, object_get(section->value, "reads"), &steps);
    }
    FOR_EACH(list, read_list(parser, object_path(root, "convert.settings"))->items) {
        check_words(parser, object_get(*list, "in"), &configurations);
        check_words(parser, object_get(*list, "keys"), &steps);
    }
}
