/* Whether as= would lose a setting of the source. */
#include "reshard/model/supplied.h"
#include "reshard/pass/canonical.h"

typedef struct {
    const char *as;
    Doubts *doubts; /* NULL to count unknown settings as lost */
    const Strings *ignored;
    Map seen; /* the name of every setting that ignore= could act on */

    /* Of the configurations at hand: the source's, then that of config=. */
    const char *label;
    const AllowList *allowed;
    Facts *facts;
} Review;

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

/* Each line has names, and prefixes that end in `*`, between spaces. */
static bool lists_key(const Strings *lines, const char *key)
{
    size_t length = strlen(key);
    FOR_EACH(line, *lines) {
        const char *words = *line;
        for (size_t size; *words; words += size + (words[size] == ' ')) {
            size = strcspn(words, " ");
            bool is_prefix = size && words[size - 1] == '*';
            if ((is_prefix || size == length) && !strncmp(words, key, size - is_prefix))
                return true;
        }
    }
    return false;
}

/* Also notes that the source has the setting. */
static bool is_ignored(Review *review, const char *key)
{
    map_set(review->facts->arena, &review->seen, key, review);
    return strings_contain(review->ignored, key);
}

/* ---- One configuration ---- */

typedef struct {
    Buffer text;   /* "a=1, b=true" */
    Buffer option; /* "a:b" */
} Findings;

static void add_finding(Arena *arena, Findings *findings, const char *key, const Object *value)
{
    /* More would push the option that fixes it past the end of the message. */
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

typedef enum { SETTING_KEPT, SETTING_FORBIDDEN, SETTING_UNKNOWN } SettingStatus;

static SettingStatus judge(Review *review, const char *configuration, const char *key, const Object *value)
{
    if (is_ignored(review, key) || assignment_of(&review->allowed->unmapped, key))
        return SETTING_KEPT;
    FOR_EACH(list, review->allowed->lists) {
        if (strcmp(list->configuration, configuration) != 0)
            continue;
        const Expr *only = assignment_of(&list->only, key);
        if (only)
            return is_allowed(value, facts_evaluate(review->facts, only)) ? SETTING_KEPT : SETTING_FORBIDDEN;
        if (lists_key(&list->known, key))
            return SETTING_KEPT;
        if (lists_key(&list->unknown, key))
            break;
    }
    return is_off(value) ? SETTING_KEPT : SETTING_UNKNOWN;
}

static void judge_configuration(Review *review, const char *name, const Object *configuration, Findings *lost,
                                Findings *unknown)
{
    Arena *arena = review->facts->arena;
    bool is_namespace = configuration->kind == OBJECT_INSTANCE && !object_is_mapping(configuration);
    const Object *keys = is_namespace ? configuration->state : configuration;
    if (!keys || !object_is_mapping(keys))
        return;
    FOR_EACH(member, keys->members) {
        const char *key = value_text(arena, member->key);
        SettingStatus status = judge(review, name, key, member->value);
        if (status != SETTING_KEPT)
            add_finding(arena, status == SETTING_FORBIDDEN ? lost : unknown, key, member->value);
    }
}

/* ---- All of them ---- */

/* Returns whether there is any configuration. */
static bool find_lost(Review *review, Findings *lost)
{
    Arena *arena = review->facts->arena;
    bool has_configuration = false;
    FOR_EACH(configuration, review->allowed->configurations) {
        const Object *content = facts_evaluate(review->facts, configuration->value);
        Findings unknown = {0};
        has_configuration |= content != NULL;
        if (content)
            judge_configuration(review, configuration->path, content, lost, review->doubts ? &unknown : lost);
        if (unknown.text.count)
            doubts_add(
                arena, review->doubts,
                "%s has %s in its %s, which ckptfs does not know, so as=%s leaves that out; if it does not "
                "change the model's output, give ignore=%s",
                review->label, unknown.text.items, configuration->path, review->as, unknown.option.items);
    }
    FOR_EACH(setting, review->allowed->unmapped)
        if (value_is_true(facts_evaluate(review->facts, setting->value)) &&
            !is_ignored(review, setting->path))
            add_finding(arena, lost, setting->path, NULL);
    return has_configuration;
}

static void check_family(Review *review)
{
    const char *failure = checks_failure(&review->allowed->require, review->facts);
    if (failure)
        refuse("%s cannot be presented as=%s: %s", review->label, review->as, failure);
    Findings lost = {0};
    bool has_configuration = find_lost(review, &lost);
    if (lost.text.count)
        refuse("%s cannot be presented as=%s: ckptfs cannot convert its %s; %sif that does not change the "
               "model's output, give ignore=%s",
               review->label, review->as, lost.text.items,
               has_configuration ? "" : "it has no configuration, so give config=PATH, or ",
               lost.option.items);
}

const char *pass_unknown_settings(Arena *arena, const Model *model)
{
    Facts facts = model_facts_of_wholes(arena, model);
    Review review = {
        .ignored = &model->options->ignored, .allowed = &model->family->allowed, .facts = &facts};
    Findings found = {0};
    find_lost(&review, &found);
    return found.text.items;
}

void allow_list_check(Conversion *conversion)
{
    Facts *facts = &conversion->facts;
    const Model *source = conversion->source;
    const Supplied *supplied = source->evidence.supplied;
    Review review = {.as = conversion->as,
                     .doubts = conversion->doubts,
                     .ignored = &source->options->ignored,
                     .label = source->label,
                     .allowed = &source->family->allowed,
                     .facts = facts};
    check_family(&review);
    if (supplied && !supplied->stands_in) {
        Facts its_facts = supplied_facts(facts->arena, supplied);
        review.label = supplied->label;
        review.allowed = &supplied->family->allowed;
        review.facts = &its_facts;
        check_family(&review);
    }

    FOR_EACH(name, *review.ignored)
        if (!map_get(&review.seen, *name))
            doubts_add(facts->arena, conversion->doubts,
                       "ignore=%s is not applied to %s: it has no such setting; check the spelling, or leave "
                       "it out",
                       *name, source->label);
}
