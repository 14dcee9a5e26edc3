/* Which stage and expert rank of a view holds each param, and under which key. */
#pragma once

#include "reshard/plan/plan.h"
#include "reshard/plan/stages.h"

enum { EVERY_EXPERT_RANK = -1 };

/* Where a view keeps one of the model's entries. */
typedef struct {
    const Param *param; /* for the tied head, the embedding under another name */
    const char *key;
    int model_chunk;
    int expert_rank;
} StageEntry;

typedef VECTOR(StageEntry) StageEntries;

/* Each model chunk's entries, in state dict order. Refuses an ep= that does not divide the experts. */
StageEntries *plan_assign(Plan *plan, const Stages *stages);

/* The experts of a layer that each expert rank holds, and at least 1. Refuses as plan_assign() does. */
int plan_local_experts(const Plan *plan);
