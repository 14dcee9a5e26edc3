/* Views as folder names: "mp4-pp2-bf16-as=hf". */
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "reshard/options/keys.h"
#include "reshard/options/values.h"

static const char *const dtype_words[] = {"fp32", "fp16", "bf16"}; /* in the order of dtypes[] */

/* What stands between two dashes. */
typedef struct {
    const char *key;
    const char *text;
} Term;

typedef struct {
    Arena *arena;
    const char *name;
    Options options;
} Parse;

/* The number in a word such as "pp2", or NULL. */
static const char *number_after(const char *word, const char *prefix)
{
    size_t length = strlen(prefix);
    if (strncmp(word, prefix, length) != 0)
        return NULL;
    const char *number = word + length;
    return *number && !number[strspn(number, "0123456789")] ? number : NULL;
}

/* Returns a term with no key if the word has none of the forms. */
static Term term_of(char *word)
{
    for (OptionKey key = KEY_MP; key <= KEY_DP; key++)
        if (number_after(word, key_names[key]))
            return (Term){key_names[key], number_after(word, key_names[key])};
    for (size_t i = 0; i < COUNT_OF(dtype_words); i++)
        if (!strcmp(word, dtype_words[i]))
            return (Term){key_names[KEY_DTYPE], word};
    if (codec_named(word))
        return (Term){key_names[KEY_QUANT], word};
    const char *key = strsep(&word, "=");
    return (Term){word ? key : NULL, word};
}

static void parse_name(void *argument)
{
    Parse *parse = argument;
    VECTOR(Term) terms = {0};
    for (char *rest = arena_strdup(parse->arena, parse->name); rest;) {
        char *word = strsep(&rest, "-");
        Term term = terms.count || number_after(word, "mp") ? term_of(word) : (Term){0};
        if (!term.key)
            refuse_with(&(Error){ENOENT, "not the name of a view, such as mp4 or mp4-pp2-bf16"});
        PUSH(parse->arena, terms, term);
    }
    FOR_EACH(term, terms) {
        OptionKey key = key_named(term->key);
        if (key > LAST_VIEW_KEY)
            refuse_option("%.200s= is not a view option; other options go after -o", term->key);
        if (key_given(&parse->options, key))
            refuse_option("it sets %s twice", key_names[key]);
        key_set(parse->arena, &parse->options, key, term->text);
    }
    options_finish(&parse->options);
}

bool view_parse(const char *name, View *view, Error *error)
{
    Parse parse = {.arena = arena_new(), .name = name};
    if (!parse.arena)
        return error_set(error, ENOMEM, "out of memory");
    bool parsed = attempt(parse_name, &parse, error);
    arena_free(parse.arena);
    if (!parsed)
        return error_set(error, error->code, "%.255s: %s", name, error->message);
    *view = parse.options.view;
    return true;
}

PRINTF_LIKE(2, 3) static void append(char name[VIEW_NAME_SIZE], const char *format, ...)
{
    size_t used = strlen(name);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name + used, VIEW_NAME_SIZE - used, format, arguments);
    va_end(arguments);
}

static void append_quantizing(char name[VIEW_NAME_SIZE], const View *view)
{
    append(name, "-%s", view->quant->name);
    if (!view->quant->is_grouped)
        return;
    if (view->bits != DEFAULT_BITS)
        append(name, "-bits=%d", view->bits);
    if (view->groups != DEFAULT_GROUPS)
        append(name, "-groups=%d", view->groups);
    if (!view->extra_grouping)
        append(name, "-extra_grouping=off");
}

void view_name(const View *view, char name[VIEW_NAME_SIZE])
{
    snprintf(name, VIEW_NAME_SIZE, view->mp ? "mp%d" : "source", view->mp);
    const int sizes[] = {
        [KEY_PP] = view->pp, [KEY_VPP] = view->vpp, [KEY_EP] = view->ep, [KEY_DP] = view->dp};
    for (OptionKey key = KEY_PP; key <= KEY_DP; key++)
        if (sizes[key])
            append(name, "-%s%d", key_names[key], sizes[key]);
    if (view->dtype)
        append(name, "-%s", dtype_words[view->dtype - dtypes]);
    if (view->quant)
        append_quantizing(name, view);
    if (view->drop_optimizer && !view->quant && !*view->as && !view->master_weights)
        append(name, "-optimizer=drop");
    if (!view->drop_optimizer && *view->as)
        append(name, "-optimizer=keep");
    if (view->master_weights)
        append(name, "-weights=master");
    if (view->merged_lora)
        append(name, "-lora=merge");
    if (*view->as)
        append(name, "-as=%s", view->as);
    if (view->format)
        append(name, "-format=%s", view->format == VIEW_TORCH ? "torch" : "torch_dist");
    if (*view->dialect)
        append(name, "-dialect=%s", view->dialect);
    for (int i = 0; i < view->stage_bounds; i++)
        append(name, i ? ":%d" : "-stages=%d", view->stages[i]);
}
