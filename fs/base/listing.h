/* The names in one folder. A zeroed Listing is empty. */
#pragma once

#include "reshard/tree/engine.h"

typedef struct {
    char *name;
    mode_t type; /* S_IFDIR and the like; 0 if unknown */
    ino_t inode; /* of a real file; else 0 */
} Listed;

typedef VECTOR(Listed) Listing;

bool listing_add(Listing *listing, const char *name, mode_t type, ino_t inode, Error *error);

/* Adds the names in a folder of a view. */
bool listing_add_view(Listing *listing, Engine *engine, const View *view, const char *path, Error *error);

/* Adds the names in a real folder, but for "." and "..". The descriptor may be an O_PATH one. */
bool listing_add_folder(Listing *listing, int folder, Error *error);

/* Frees the names; for SCOPED(listing). */
void drop_listing(Listing *listing);
