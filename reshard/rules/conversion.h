/* What as= needs of a family beside its architecture and its name map. */
#pragma once

#include "reshard/rules/clauses.h"

/* Some of the keys of one configuration, and what as= makes of them. */
typedef struct {
    const char *configuration;
    Assignments only; /* the one value that each may have */
    Strings known;    /* read by facts, or harmless: lines of names, and of prefixes that end in `*` */
    Strings unknown;  /* likewise: keys that stay unknown even if a later list has them */
} KeyList;

/* Which sources can be converted without losing a setting. */
typedef struct {
    Checks require;
    Assignments configurations; /* where a source keeps its settings, by name */
    VECTOR(KeyList) lists;      /* the first that has a key decides */
    Assignments unmapped;       /* by key, a condition that says whether its value would be lost */
} AllowList;

/* The files of a family that as= can name. */
typedef struct {
    const char *as;
    bool is_whole;       /* they know no tensor parallelism */
    bool keeps_names;    /* they have the names of transformers, so a source with those needs no name map */
    bool lacks_settings; /* they record no configuration */
    bool keeps_architecture; /* of those that fit, the source's own is written */
    Strings dialects;        /* the first is the default */
    const char *tag;         /* the folder of its shards, or NULL */
    const char *tracker;
    Assignments shard; /* what its shards hold beside the weights */
    ConfigRewrites files;
    Strings tokenizer; /* the names of the files that it takes from the folder of config= */
    Strings stale;     /* patterns of the source's files that it leaves out */
} TargetFiles;
