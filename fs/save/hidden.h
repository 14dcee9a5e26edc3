/* What of the source a save folder hides for good, kept in its one file .ckptfs.
 *
 * The file is made on the first removal, and only grows. It is a file so that nothing that looks for tags
 * takes it for one. Mounts on several nodes may share it. Thread-safe.
 */
#pragma once

#include "reshard/base/error.h"

#define HIDDEN_FILE ".ckptfs"

typedef enum {
    HIDE_PATH = '-',   /* the name, and all below it */
    HIDE_SHARDS = '=', /* the shards of the tag with this path */
} Hiding;

typedef struct Hidden Hidden;

/* Borrows the save folder's descriptor. Returns NULL when memory is short. */
Hidden *hidden_new(int folder);
void hidden_free(Hidden *hidden); /* accepts NULL */

/* Takes in what has been added to the file, by anyone. */
bool hidden_refresh(Hidden *hidden, Error *error);

/* As of the latest refresh. */
bool hidden_has(Hidden *hidden, Hiding what, const char *path);

/* Returns once the record is on disk. */
bool hidden_add(Hidden *hidden, Hiding what, const char *path, Error *error);
