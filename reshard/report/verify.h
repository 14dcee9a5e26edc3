/* Checks that read the data. They run on all cores, in bounded memory, and go on after a finding. */
#pragma once

#include "reshard/base/map.h"
#include "reshard/engine.h"

/* One run of checks. The caller fills in the first group; the rest starts zeroed. */
typedef struct {
    Arena *arena;
    Runtime *runtime;
    void *context;
    void (*found)(void *context, const char *finding);
    void (*expect)(void *context, uint64_t bytes);  /* begins a stage of about so many bytes */
    void (*advance)(void *context, uint64_t bytes); /* called on any thread */

    size_t tensors; /* that were read */
    Map findings;   /* by their text, so that each is told once */
} Verifier;

/* Every tag: that it can be understood, its CRCs, its replicas, and that its values are finite. */
void verify_source(Verifier *verifier, const Engine *engine);

/* The CRCs and values of one file of torch.save or safetensors. */
void verify_file(Verifier *verifier, const char *path);

/* Whether the newest tags hold the same weights, by value; with a `dtype`, once both are rounded to it.
 * Refuses if either cannot be understood. Findings call them A and B. */
void verify_same(Verifier *verifier, const Engine *a, const Engine *b, const DType *dtype);

void verifier_report(Verifier *verifier, const char *format, ...) PRINTF_LIKE(2, 3);
