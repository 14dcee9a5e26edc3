#include "reshard/plan/numbering.h"

#include <sys/param.h>

/* Far above any model's layers or experts, and far below overflow when multiplied by a count of ranks. */
enum { MAX_NUMBER = 1 << 16 };

int name_number(const Strings *patterns, const char *field, const char *name)
{
    Match match;
    int64_t number = pattern_match_any(patterns, name, &match) ? match_number(&match, field) : -1;
    if (number > MAX_NUMBER)
        refuse("%s: no model has so high a number for its %s", name, field);
    return (int)number;
}

int model_count_numbered(const Model *model, const Strings *patterns, const char *field)
{
    int count = 0;
    FOR_EACH(param, model->params)
        count = MAX(count, name_number(patterns, field, (*param)->name) + 1);
    return count;
}

static const char *shift(Arena *arena, const Strings *patterns, const char *field, const char *name, int by)
{
    Match match;
    if (!by || !pattern_match_any(patterns, name, &match))
        return name;
    return match_renumber(arena, &match, field, match_number(&match, field) + by);
}

Param param_renumber(Arena *arena, const Family *family, const Param *param, int layers, int experts)
{
    Param copy = *param;
    copy.name = shift(arena, &family->layers, "layer", copy.name, layers);
    copy.name = shift(arena, &family->experts, "expert", copy.name, experts);
    size_t nest = strlen(param->name) - strlen(param->key);
    if (strncmp(copy.name, param->name, nest) != 0)
        refuse("%s of %s cannot be renumbered, as its number is in the key of a dict around it", param->name,
               param->files[0]);
    copy.key = copy.name + nest;
    return copy;
}

Param *model_tied_embedding(const Model *model)
{
    return model->family->tied_to ? map_get(&model->by_name, model->family->tied_to) : NULL;
}

const char *tied_head_name(Arena *arena, const Family *family)
{
    char *name = arena_strdup(arena, family->tied_head ? family->tied_head : "");
    for (char *slash = name; (slash = strchr(slash, '/'));)
        *slash = '.';
    return name;
}

/* A job makes the head with the rest of its module, or else right after the module around the embedding. */
bool param_follows_head(const Param *param, const char *head, const Param *embedding)
{
    const char *dot = strrchr(head, '.');
    if (dot && !strncmp(head, param->name, (size_t)(dot - head) + 1))
        return true;
    return embedding->nest.count && param->nest.count &&
           !object_equal(param->nest.items[0].key, embedding->nest.items[0].key);
}

void param_check_staged(const Family *family, const Param *param)
{
    if (name_number(&family->layers, "layer", param->name) < 0 &&
        !pattern_match_any(&family->first_stage, param->name, NULL) &&
        !pattern_match_any(&family->last_stage, param->name, NULL))
        refuse("%s: the family %s does not say which pipeline stage holds %s; list it under \"layers\", "
               "\"first_stage\" or \"last_stage\" in rules=FILE",
               param->files[0], family->name, param->name);
}
