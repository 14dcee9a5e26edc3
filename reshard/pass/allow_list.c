/* Whether as= would lose a setting of the source. */
#include "reshard/model/supplied.h"
#include "reshard/pass/canonical.h"

typedef struct {
    Conversion *conversion;
    const Strings *ignored;
    Map seen; /* the name of every setting that ignore= could act on */

    /* Of the configurations at hand: the source's, then that of config=. */
    const char *label;
    const AllowList *allowed;
    Facts *facts;
} Audit;

static bool is_off(const Object *value)
{
    if (!value_is_true(value))
        return true;
    if (object_is_sequence(value) || value->kind == OBJECT_DICT)
        return !value->items.count && !value->members.count;
    return object_text(value) && !*object_text(value);
}

/* None leaves a number or a name at its default, but turns a switch off. */
static bool is_allowed(const Object *value, const Object *allowed)
{
    if (is_off(allowed))
        return is_off(value);
    return object_is_none(value) ? allowed->kind != OBJECT_BOOL : object_equal(value, allowed);
}

static bool words_name(const char *words, const char *key)
{
    size_t length = strlen(key);
    for (size_t size; *words; words += size + (words[size] == ' ')) {
        size = strcspn(words, " ");
        bool is_prefix = size && words[size - 1] == '*';
        if ((is_prefix || size == length) && !strncmp(words, key, size - is_prefix))
            return true;
    }
    return false;
}

/* Marks the setting as one that the source has. */
static bool is_ignored(Audit *audit, const char *key)
{
    map_set(audit->facts->arena, &audit->seen, key, audit);
    return strings_contain(audit->ignored, key);
}

/* ---- One configuration ---- */

typedef struct {
    Buffer text;   /* "a=1, b=true" */
    Buffer option; /* "a:b" */
} Findings;

static void add_finding(Arena *arena, Findings *findings, const char *key, const Object *value)
{
    /* More would push the way out past the end of the message. */
    enum { MAX_NAMED = 500 };
    if (findings->text.count > MAX_NAMED)
        return;
    buffer_printf(arena, &findings->text, "%s%s", findings->text.count ? ", " : "", key);
    if (!object_is_none(value) && !object_is_container(value))
        buffer_printf(arena, &findings->text, "=%.40s", value_text(arena, value));
    buffer_printf(arena, &findings->option, "%s%s", findings->option.count ? ":" : "", key);
    if (findings->text.count > MAX_NAMED)
        buffer_printf(arena, &findings->text, " and perhaps more");
}

typedef enum { SETTING_KEPT, SETTING_FORBIDDEN, SETTING_UNKNOWN } Verdict;

static Verdict judge(Audit *audit, const char *configuration, const char *key, const Object *value)
{
    if (is_ignored(audit, key) || assignment_of(&audit->allowed->unmapped, key))
        return SETTING_KEPT;
    FOR_EACH(list, audit->allowed->lists) {
        if (strcmp(list->configuration, configuration) != 0)
            continue;
        const Expr *only = assignment_of(&list->only, key);
        if (only)
            return is_allowed(value, facts_evaluate(audit->facts, only)) ? SETTING_KEPT : SETTING_FORBIDDEN;
        FOR_EACH(words, list->known)
            if (words_name(*words, key))
                return SETTING_KEPT;
        FOR_EACH(words, list->unknown)
            if (words_name(*words, key))
                return is_off(value) ? SETTING_KEPT : SETTING_UNKNOWN;
    }
    return is_off(value) ? SETTING_KEPT : SETTING_UNKNOWN;
}

static void judge_configuration(Audit *audit, const char *name, const Object *configuration, Findings *lost,
                                Findings *unknown)
{
    Arena *arena = audit->facts->arena;
    bool is_namespace = configuration->kind == OBJECT_INSTANCE && !object_is_mapping(configuration);
    const Object *keys = is_namespace ? configuration->state : configuration;
    if (!keys || !object_is_mapping(keys))
        return;
    FOR_EACH(member, keys->members) {
        const char *key = value_text(arena, member->key);
        Verdict verdict = judge(audit, name, key, member->value);
        if (verdict != SETTING_KEPT)
            add_finding(arena, verdict == SETTING_FORBIDDEN ? lost : unknown, key, member->value);
    }
}

/* ---- All of them ---- */

/* Unknown settings become doubts, unless `unknown` is to collect them. Returns whether there is any
 * configuration. */
static bool find_lost(Audit *audit, Findings *lost, Findings *unknown)
{
    Arena *arena = audit->facts->arena;
    bool has_configuration = false;
    FOR_EACH(configuration, audit->allowed->configurations) {
        const Object *content = facts_evaluate(audit->facts, configuration->value);
        Findings own = {0};
        has_configuration |= content != NULL;
        if (content)
            judge_configuration(audit, configuration->path, content, lost, unknown ? unknown : &own);
        if (own.text.count)
            doubts_add(
                arena, audit->conversion->doubts,
                "%s has %s in its %s, which ckptfs does not know, so as=%s leaves that out; if it does not "
                "change the model's output, give ignore=%s",
                audit->label, own.text.items, configuration->path, audit->conversion->as, own.option.items);
    }
    FOR_EACH(setting, audit->allowed->unmapped)
        if (value_is_true(facts_evaluate(audit->facts, setting->value)) && !is_ignored(audit, setting->path))
            add_finding(arena, lost, setting->path, NULL);
    return has_configuration;
}

static void check_family(Audit *audit)
{
    const char *as = audit->conversion->as;
    const char *failure = checks_failure(&audit->allowed->require, audit->facts);
    if (failure)
        refuse("%s cannot be presented as=%s: %s", audit->label, as, failure);
    Findings lost = {0};
    bool has_configuration = find_lost(audit, &lost, NULL);
    if (lost.text.count)
        refuse("%s cannot be presented as=%s: no name map expresses its %s; %sif that does not change the "
               "model's output, give ignore=%s",
               audit->label, as, lost.text.items,
               has_configuration ? "" : "it has no configuration, so give config=PATH, or ",
               lost.option.items);
}

const char *pass_unknown_settings(Arena *arena, const Model *model)
{
    Doubts ignored = {0};
    Conversion conversion = {
        .source = model, .as = "", .doubts = &ignored, .facts = model_facts_of_wholes(arena, model)};
    Audit audit = {&conversion, &model->options->ignored, .label = model->label, &model->family->allowed,
                   &conversion.facts};
    Findings found = {0};
    find_lost(&audit, &found, &found);
    return found.text.items;
}

void allow_list_check(Conversion *conversion)
{
    Facts *facts = &conversion->facts;
    const Model *source = conversion->source;
    const Supplied *supplied = source->evidence.supplied;
    Audit audit = {.conversion = conversion,
                   .ignored = &source->options->ignored,
                   .label = source->label,
                   .allowed = &source->family->allowed,
                   .facts = facts};
    check_family(&audit);
    if (supplied && !supplied->stands_in) {
        Facts its_facts = supplied_facts(facts->arena, supplied);
        audit.label = supplied->label;
        audit.allowed = &supplied->family->allowed;
        audit.facts = &its_facts;
        check_family(&audit);
    }

    FOR_EACH(name, *audit.ignored)
        if (!map_get(&audit.seen, *name))
            doubts_add(facts->arena, conversion->doubts,
                       "ignore=%s is not applied to %s: it has no such setting; check the spelling, or leave "
                       "it out",
                       *name, source->label);
}
