/* A share in a mount that lasts for as long as any process has one.
 *
 * Processes that ask for the same mount meet in $TMPDIR/ckptfs-UID/, at the mount point KEY and the file
 * KEY.lock. Three bytes of that file are locked, so the kernel settles the accounts of whoever is killed:
 *
 *     0   the gate    held alone, to mount or unmount
 *     1   the users   shared by all who have a lease; the daemon waits to have it alone, and then unmounts
 *     2   the daemon  held until it has exited
 */
#pragma once

#include <limits.h>

#include "reshard/base/error.h"

typedef struct {
    char point[PATH_MAX];
    char lock_path[PATH_MAX];
    int lock;
} Lease;

/* Takes a lease on the mount that `identity` describes. If nobody has it mounted, returns with `*must_mount`
 * set and the gate held, until lease_admit() or lease_end(). Otherwise lends the daemon its cores. */
bool lease_begin(Lease *lease, const char *identity, bool *must_mount, Error *error);
void lease_admit(const Lease *lease);

/* Gives it up. The last to do so unmounts. */
void lease_end(Lease *lease);

/* Call it next. If that has unmounted, with no file left open, waits for the daemon to write the cache and
 * exit: a scheduler kills what a job leaves behind. */
void lease_await_daemon(Lease *lease);

/* For a daemon forked under the gate, which has closed `lock`: starts the thread that unmounts once
 * no lease is left. The lease must last until the process exits. */
bool lease_watch(Lease *lease, Error *error);
void lease_stop_watching(void); /* for good, just before exiting */
