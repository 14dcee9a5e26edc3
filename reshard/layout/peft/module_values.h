/* A number that some modules override: `r` with rank_pattern, and `lora_alpha` with alpha_pattern.
 *
 * Each key K of the overrides is a regular expression of Python's. A module takes the value of the first for
 * which (.*\.)?(K)$ matches its name.
 */
#pragma once

#include "reshard/layout/peft/config.h"

typedef struct ModuleValues ModuleValues;

/* Refuses a value that is no number, and an expression that POSIX's cannot stand in for. */
const ModuleValues *module_values_read(Arena *arena, const AdapterConfig *config, const char *setting,
                                       const char *overrides);

double module_value(const ModuleValues *values, const char *module);
