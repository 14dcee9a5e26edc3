/* The numbers of layers and experts in tensor names. Each stage and expert rank counts its own from 0. */
#pragma once

#include "reshard/model/model.h"

/* The number that the first matching pattern captures as `field`, or -1. */
int name_number(const Strings *patterns, const char *field, const char *name);

static inline bool name_is_of_expert(const Family *family, const char *name)
{
    return name_number(&family->experts, "expert", name) >= 0;
}

/* The highest name_number() in the model, plus one. */
int model_count_numbered(const Model *model, const Strings *patterns, const char *field);

/* A copy of `param` whose name and key have these amounts added to the numbers of its layer and expert. */
Param param_renumber(Arena *arena, const Family *family, const Param *param, int layers, int experts);

/* The embedding that the family may tie its head to; NULL if the model has none. */
Param *model_tied_embedding(const Model *model);

/* The name in a model of the family's tied head. */
const char *tied_head_name(Arena *arena, const Family *family);

/* Whether a job makes `param` after the tied head of this name. */
bool param_follows_head(const Param *param, const char *head, const Param *embedding);

/* Refuses a tensor that the family puts on no stage. */
void param_check_staged(const Family *family, const Param *param);
