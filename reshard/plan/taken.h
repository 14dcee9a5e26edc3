/* No option is passed over in silence. Code that applies one takes it, also where the result is already as
 * asked. After planning, whatever was given and not taken is reported.
 */
#pragma once

#include "reshard/options/keys.h"
#include "reshard/plan/plan.h"

static inline void option_take(Plan *plan, OptionKey key)
{
    plan->taken |= UINT64_C(1) << key;
}

/* Refuses a changed size, or any `mp` above 1, that was not taken: a job of that size would load the wrong
 * pieces. */
void options_check_sizes(const Plan *plan);

/* Adds a doubt for each other option that was not taken, or that contradicts the files. */
void options_doubt(Plan *plan);
