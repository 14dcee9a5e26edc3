#include "reshard/layout/peft/module_values.h"

#include <math.h>
#include <regex.h>

enum { LONGEST_EXPRESSION = 1024 };

#define WORD "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_"

typedef struct {
    const char *key;
    regex_t *expression; /* NULL if the key is only words and dots: there may be hundreds of those */
    double value;
} Override;

struct ModuleValues {
    double fallback;
    VECTOR(Override) overrides;
};

/* ---- From Python's expressions to POSIX's ---- */

/* Each of these takes the token at `*at`, and returns its translation; NULL if it has none. */

static const char *take_escape(Arena *arena, const char **at)
{
    char escaped = (*at)[1];
    *at += 2;
    if (escaped == 'd' || escaped == 'w')
        return escaped == 'd' ? "[0123456789]" : "[" WORD "]";
    return escaped && strchr("._-", escaped) ? arena_printf(arena, "[%c]", escaped) : NULL;
}

static const char *take_set(Arena *arena, const char **at)
{
    const char *start = *at;
    const char *members = start + 1 + (start[1] == '^');
    const char *end = members + strspn(members, WORD ".-");
    *at = end + 1;
    return end > members && *end == ']' ? arena_copy(arena, start, (size_t)(*at - start)) : NULL;
}

/* Laziness changes how a whole name matches, but not whether it does. */
static const char *take_repeat(Arena *arena, const char **at)
{
    const char *repeat = arena_copy(arena, *at, 1);
    *at += (*at)[1] == '?' ? 2 : 1;
    return **at && strchr("*+?", **at) ? NULL : repeat;
}

static const char *take_token(Arena *arena, const char **at)
{
    if (**at == '\\')
        return take_escape(arena, at);
    if (**at == '[')
        return take_set(arena, at);
    if (strchr("*+?", **at))
        return take_repeat(arena, at);
    if (!strncmp(*at, "(?", 2)) {
        *at += 3;
        return (*at)[-1] == ':' ? "(" : NULL;
    }
    return strchr(WORD ".-|()^$", **at) ? arena_copy(arena, (*at)++, 1) : NULL;
}

static void free_expression(void *expression)
{
    regfree(expression);
}

static regex_t *compile(Arena *arena, const char *key)
{
    if (strlen(key) > LONGEST_EXPRESSION)
        return NULL;
    Buffer text = {0};
    for (const char *at = key; *at;) {
        const char *token = take_token(arena, &at);
        if (!token)
            return NULL;
        buffer_printf(arena, &text, "%s", token);
    }
    regex_t *expression = NEW(arena, regex_t);
    if (regcomp(expression, arena_printf(arena, "^(.*[.])?(%s)$", text.items), REG_EXTENDED | REG_NOSUB))
        return NULL;
    arena_defer(arena, free_expression, expression);
    return expression;
}

/* ---- Values ---- */

static double number(const AdapterConfig *config, const char *setting, const Object *value)
{
    if (value && value->kind == OBJECT_INT)
        return (double)value->integer;
    if (!value || value->kind != OBJECT_FLOAT || !isfinite(value->real))
        refuse("%s lacks a number for %s; restore that file", config->label, setting);
    return value->real;
}

const ModuleValues *module_values_read(Arena *arena, const AdapterConfig *config, const char *setting,
                                       const char *overrides)
{
    ModuleValues *values = NEW(arena, ModuleValues);
    values->fallback = number(config, setting, object_get(config->content, setting));
    const Object *listed = object_get(config->content, overrides);
    if (object_is_none(listed))
        return values;
    if (!object_is_mapping(listed))
        refuse("%s: %s is no dictionary; restore that file", config->label, overrides);
    FOR_EACH(member, listed->members) {
        const char *key = object_text(member->key);
        bool is_plain = !key[strspn(key, WORD ".")];
        regex_t *expression = is_plain ? NULL : compile(arena, key);
        if (!is_plain && !expression)
            refuse(
                "%s: ckptfs cannot follow the regular expression %s of %s; list the modules' names instead",
                config->label, key, overrides);
        PUSH(arena, values->overrides, (Override){key, expression, number(config, overrides, member->value)});
    }
    return values;
}

/* A dot of the key is any character. */
static bool ends_with_words(const char *module, const char *key)
{
    if (strlen(key) > strlen(module))
        return false;
    const char *end = module + strlen(module) - strlen(key);
    for (size_t i = 0; key[i]; i++)
        if (key[i] != '.' && key[i] != end[i])
            return false;
    return end == module || end[-1] == '.';
}

static bool applies(const Override *override, const char *module)
{
    if (!override->expression)
        return ends_with_words(module, override->key);
    int status = regexec(override->expression, module, 0, NULL, 0);
    if (status && status != REG_NOMATCH)
        refuse_out_of_memory();
    return !status;
}

double module_value(const ModuleValues *values, const char *module)
{
    FOR_EACH(override, values->overrides)
        if (applies(override, module))
            return override->value;
    return values->fallback;
}
