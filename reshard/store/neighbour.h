/* Files that a scan reads beside the shards. folder_neighbour() is for those that expressions name. */
#pragma once

#include "reshard/store/folder.h"

enum { MAX_CONFIG_SIZE = 16 << 20 };

typedef enum {
    NEIGHBOUR_PRESENCE, /* only whether it is there */
    NEIGHBOUR_BYTES,    /* opened, to be served as it is */
    NEIGHBOUR_JSON,     /* opened and parsed */
    NEIGHBOUR_YAML,     /* likewise */
} NeighbourUse;

/* Enters a file that need not be there among the folder's neighbours, by a path that is absolute or relative
 * to the folder. A path that was entered before gives the same answer. */
Neighbour *neighbour_open(Folder *folder, const char *path, NeighbourUse use);
