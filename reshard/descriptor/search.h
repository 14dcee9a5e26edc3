/* What the search for a folder's descriptors found. Private to this folder. */
#pragma once

#include "reshard/descriptor/descriptor.h"
#include "reshard/descriptor/probe.h"

/* A folder that is searched. */
typedef struct {
    const char *path;
    const char *from_shards; /* "", "..", "../.." and so on; or `path`, if a link leads to the shards */
    int level;
    bool is_in_source;
} Home;

/* A file that is or may be a descriptor, and was not taken as this folder's. */
typedef struct {
    const char *name;
    Home home;
    ProbeKind kind;
    const char *problem; /* unless it is a descriptor; then these: */
    Object *version;
    const char *listed; /* its first file, as it is written */
    const char *shard;  /* the real path of that; NULL if it is not there */
} Suspect;

typedef struct DescriptorSearch {
    Descriptor *found;
    bool is_in_source; /* whether `found` lies within the source */
    VECTOR(Suspect) suspects;
} DescriptorSearch;

static inline bool home_is_near(const Home *home)
{
    return home->level <= 1;
}

/* Searches the folder and, if `goes_up`, those above it. A later call returns the first one's result. */
const DescriptorSearch *descriptor_search(Folder *folder, bool goes_up);
