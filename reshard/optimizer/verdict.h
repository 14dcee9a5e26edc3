/* Which of an optimizer's values may be cut. State is cut like its parameter, and scalars are copied from one
 * rank. That is right only if each element of the state belongs to the same element of the parameter, and no
 * scalar describes one rank's piece. Shapes do not show this, so keys are checked against an allow-list.
 */
#pragma once

#include "reshard/plan/plan.h"

typedef enum {
    FORM_SHAPED,     /* like its parameter */
    FORM_SCALAR,     /* the same on every rank */
    FORM_OWN_SCALAR, /* differs between ranks */
} StateForm;

typedef struct {
    const char *key;
    StateForm form;
    const DType *dtype; /* if it is shaped */
    const char *param, *file;
} StateValue;

/* Whether one optimizer's state may be cut. Each field is the first such reason that was found, or NULL. */
typedef struct {
    const char *refusal;
    const char *doubt;
} Verdict;

/* Whether any of the lists has this key. */
bool is_state_key(const char *key);

void verdict_add(Arena *arena, Verdict *verdict, const StateValue *value);

/* For a view that cuts the state anew: refuses it, or adds the doubt. */
void verdict_apply(Plan *plan, const Verdict *verdict);

/* Refuses, and names optimizer=drop as the way out. */
#define optimizer_refuse(format, ...) \
    refuse(format "; or leave the optimizer's state out with optimizer=drop", __VA_ARGS__)

/* The same, unless `problem` is NULL. */
void optimizer_check(const char *problem);
