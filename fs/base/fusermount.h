/* The system's setuid program that mounts and unmounts for other users than root. */
#pragma once

#include <stdbool.h>

/* "fusermount3", or "fusermount" on a machine that has only FUSE 2's. */
const char *fusermount_name(void);

/* Whether libfuse will find the program. */
bool fusermount_is_reachable(void);

/* libfuse knows only the name fusermount3. On a machine with only FUSE 2's program, this adds the tarball's
 * libexec/ to PATH, where a script of that name runs it. Not thread-safe. */
void fusermount_make_reachable(void);
