/* Checks that read the data. They run on all cores, in bounded memory, and go on after a finding. */
#pragma once

#include "reshard/base/doubts.h"
#include "reshard/base/map.h"
#include "reshard/recipe/audit.h"
#include "reshard/tree/engine.h"

/* One run of checks. The caller fills in the first group; the rest starts zeroed. */
typedef struct {
    Arena *arena;
    Runtime *runtime;
    Sums *sums;
    void *context;
    void (*found)(void *context, const char *finding);
    void (*measured)(void *context, const char *line); /* the error of a tensor under quant= */
    void (*expect)(void *context, uint64_t bytes);     /* begins a stage of about so many bytes */
    void (*advance)(void *context, uint64_t bytes);    /* called on any thread */

    const char *side; /* "A" or "B" while findings are about one of two sources; else NULL */
    size_t tensors;   /* that were read */
    Map findings;     /* by their text, so that each is reported once */
} Verifier;

/* Every tag: that it can be understood, its CRCs, its replicas, that its values are finite, and that its
 * optimizer's files come from one save. With quant=, the error of each weight that it takes. Then the CRCs
 * and values of every other file of tensors. */
void verify_source(Verifier *verifier, const Engine *engine);

/* The CRCs and values of one file of torch.save or safetensors. */
void verify_file(Verifier *verifier, const char *path);

/* How two sources are compared. */
typedef struct {
    const DType *dtype; /* that weights are rounded to, or NULL */
    bool with_optimizer;
} Likeness;

/* Whether the newest tags hold the same model, by value, and have the right CRCs. Refuses if either cannot be
 * understood. Findings call them A and B. */
void verify_same(Verifier *verifier, const Engine *a, const Engine *b, Likeness likeness);

void verifier_report(Verifier *verifier, const char *format, ...) PRINTF_LIKE(2, 3);

/* Warns of each doubt; if `strict`, each is a finding. */
void verifier_raise(Verifier *verifier, const Doubts *doubts, bool strict);
