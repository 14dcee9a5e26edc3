/* Detecting whether a file is a descriptor, intact or damaged. */
#pragma once

#include "reshard/format/object.h"
#include "reshard/store/site.h"

typedef enum {
    PROBE_OTHER,
    PROBE_DESCRIPTOR,
    PROBE_DAMAGED, /* it has a descriptor's keys, but cannot be read as one */
    PROBE_UNKNOWN, /* it is closed to the daemon, or named like a descriptor and too damaged to parse */
} ProbeKind;

typedef struct {
    ProbeKind kind;
    const Object *json;  /* of a DESCRIPTOR */
    const char *problem; /* of the last two kinds; it names the file */
    bool has_version;    /* whether a DAMAGED one has that key */
} Probe;

/* Looks at `file`, which is relative to the folder `base`; `name` is for messages. Of a large file it reads
 * only the ends, unless they have a descriptor's keys. Refuses only if the disk fails. */
Probe descriptor_probe(Arena *arena, const Site *site, const char *base, const char *file, const char *name);

/* Whether descriptors are commonly given this name. */
bool is_descriptor_name(const char *name);

/* The first path that a descriptor lists, as it is written; NULL if it lists none. */
const char *descriptor_first_listed(const Object *json);

/* Whether its `type` is this one, in any case. */
bool descriptor_has_type(const Object *json, const char *type);
