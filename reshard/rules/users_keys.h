/* The keys of configurations that a user's file names. A misspelt one would act on nothing. */
#pragma once

#include "reshard/rules/lineage.h"

/* Refuses a key of the parser's file that should be read, but that neither it nor any of `others` reads, and
 * a list for a configuration that none of them has. Call it once all of them have been read. */
void users_keys_check(const Parser *parser, const RulesFiles *others);
