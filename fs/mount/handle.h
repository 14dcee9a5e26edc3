/* Open files and folders. The kernel does not release those that are open when a mount ends, so all are
 * listed. */
#pragma once

#include <pthread.h>
#include <sys/queue.h>

#include "fs/base/listing.h"
#include "fs/mount/loads.h"
#include "fs/mount/node.h"

/* Owns whichever of its contents is set. */
typedef struct Handle {
    Node *node;
    Entry *entry;    /* a virtual file's, counted by node_open_in_view() */
    Load *load;      /* a shard's */
    char *text;      /* a control file's, as it was when opened */
    int fd;          /* a saved file's, which pins its node; else -1 */
    Listing listing; /* a folder's */
    bool was_read;   /* whether that listing has been */
    LIST_ENTRY(Handle) link;
} Handle;

typedef struct {
    pthread_mutex_t lock;
    LIST_HEAD(, Handle) open;
    Loads loads; /* which shards have been open lately */
} Handles;

/* An empty handle. This and handle_close() are thread-safe. */
Handle *handle_new(Handles *handles, Node *node, Error *error);
void handle_close(Handles *handles, Handle *handle); /* accepts NULL */

/* Gives it a saved file, whose descriptor it takes over even if it fails. */
bool handle_take_saved(Handle *handle, int fd, Error *error);

/* For when no request is left. */
void handles_close_all(Handles *handles);
