/* A process that `ckptfs run` is about to start tells the daemon its rank. The daemon then finds the CRCs of
 * that rank's files while the job is still starting up. */
#pragma once

#include "fs/cli/ranks.h"

/* Does nothing if the request fails: the job then only waits longer. */
void head_start_ask(const char *point, Ranks ranks);
