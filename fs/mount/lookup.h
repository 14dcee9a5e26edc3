/* What each name in a mount means: a view, a view's file, a saved file or a control file. No FUSE here. */
#pragma once

#include "fs/mount/mount.h"

/* Looks a name up, and counts one look-up of its node. */
Node *lookup_name(const Mount *mount, const Caller *caller, Node *parent, const char *name, Error *error);

bool lookup_stat(const Mount *mount, Node *node, struct stat *stat, Error *error);

/* Adds a folder's names, with "." and "..", and with their inode numbers. */
bool lookup_list(const Mount *mount, const Caller *caller, Node *folder, Listing *listing, Error *error);

/* The entry behind a virtual file, for the caller to release. ESTALE if its name now means something else. */
Entry *lookup_entry(const Mount *mount, Node *node, Error *error);

/* The same for an open, which counts towards a load; see loads_admit(). */
Entry *lookup_entry_to_read(const Mount *mount, Node *node, Load **load, Error *error);

/* A descriptor, perhaps only an O_PATH one, of a saved file. ESTALE if it is gone. */
int lookup_reach(const Mount *mount, Node *node, Error *error);
