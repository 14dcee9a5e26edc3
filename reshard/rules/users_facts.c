#include "reshard/rules/users_facts.h"

/* The facts that C code reads, beside those that options give. */
static const char *const read_by_code[] = {
    "$absent_keys",
    "balanced_on",
    "$configuration",
    "dialects_share_names",
    "equal_shards",
    "first_layer",
    "has_own_head",
    "head_is_tied",
    "head_position",
    "is_quantized",
    "is_tied",
    "padded_for_mp",
    "positions",
    "row_bits",
    "saved_experts",
    "saved_layers",
    "uneven_stages",
    "$cut_by_rows",
    "$cut_grain",
    "$head_count_keys",
    "$expert_group_size",
    "$expert_tensors",
    "$bucket_size",
    "$lasting_bucket_size",
    "$last_stage_embeds",
    "$as_hf_converts",
    "$may_number_layers",
};

static bool is_in_message(Arena *arena, const Checks *checks, const char *fact)
{
    const char *field = arena_printf(arena, "{%s", fact);
    FOR_EACH(check, *checks)
        if (strstr(check->message, field))
            return true;
    return false;
}

static bool is_read(Arena *arena, const Family *family, const RulesFiles *lineage, const char *fact)
{
    bool found = fact_is_built_in(fact) || architecture_setting(&family->architecture, fact);
    for (size_t i = 0; i < COUNT_OF(read_by_code); i++)
        found |= !strcmp(read_by_code[i], fact);
    FOR_EACH(file, *lineage)
        found |= map_get((*file)->mentions, fact) ||
                 (!(*file)->is_users && object_get(object_get((*file)->root, "facts"), fact));
    const Checks *checks[] = {&family->require, &family->limits, &family->notices, &family->doubts,
                              &family->allowed.require};
    for (size_t i = 0; i < COUNT_OF(checks) && !found; i++)
        found = is_in_message(arena, checks[i], fact);
    return found;
}

static void note_facts(Arena *arena, Family *family, const Object *facts, const RulesFiles *const lineages[2])
{
    if (!facts)
        return;
    FOR_EACH(fact, facts->members) {
        const char *name = object_text(fact->key);
        PUSH(arena, family->users_facts, name);
        if (!is_read(arena, family, lineages[0], name) && !is_read(arena, family, lineages[1], name))
            PUSH(arena, family->unused_facts, name);
    }
}

void family_note_users_facts(Arena *arena, Family *family, const RulesFiles *lineage,
                             const RulesFiles *architecture)
{
    const RulesFiles *const both[] = {lineage, architecture};
    const RulesFile *last = lineage->items[lineage->count - 1];
    if (last->is_users)
        note_facts(arena, family, object_get(last->root, "facts"), both);
    last = architecture->count ? architecture->items[architecture->count - 1] : NULL;
    if (last && last->is_users && family->framework.name)
        note_facts(arena, family, object_get(object_get(last->root, family->framework.name), "facts"), both);
}
