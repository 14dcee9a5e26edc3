#pragma once

#include "fs/cli/command.h"

/* A text that holds all that two calls must have in common to share a mount, as things stand now. Refuses if
 * the source or the rules file cannot be opened. */
const char *sharing_terms(const Call *call);
