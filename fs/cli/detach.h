/* Becoming a daemon without losing a message: the caller's process stays until the daemon is ready. */
#pragma once

#include "reshard/base/error.h"

/* Forks, and returns in the child, which still has the terminal. The parent exits with 0 once the child calls
 * detach_finish(), or else with the child's own status. Call it before any thread is started. */
bool detach_begin(Error *error);

/* Leaves the terminal and the working folder, turns messages to syslog, and lets the parent go. */
void detach_finish(void);
