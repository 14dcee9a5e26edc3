/* One mount, from checking its source to unmounting. One at a time in a process. */
#pragma once

#include "reshard/options/options.h"

typedef struct Session Session;

/* Checks the source and mounts it on `point`, which comes from point_resolve(). Starts threads, so call it
 * after any fork. `options` must outlive the session, and have a view if they have save=. */
Session *session_open(const char *source, const char *point, const Options *options, Error *error);

/* Answers requests until the mount is unmounted, or SIGINT, SIGTERM or SIGHUP arrives. */
bool session_serve(Session *session, Error *error);

/* Unmounts, then finishes what the cache has pending. */
void session_close(Session *session);
