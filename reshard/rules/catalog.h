/* The families that a mount knows: the built-in ones, and the user's rules file. Each is read when it is
 * first asked for, by any thread. */
#pragma once

#include "reshard/rules/family.h"

typedef struct {
    const Family *any;             /* for a model that no family has rules for */
    const Family *any_in_ranks;    /* the same in DeepSpeed's files */
    const Family *own;             /* the user's, if the rules file names a family */
    const Family *chosen;          /* if detection is to be skipped */
    const Family *chosen_in_ranks; /* its entry in catalog_in_ranks(), or NULL */

    Strings shards;       /* the patterns of all candidates of the layout "ranks" */
    Strings weight_files; /* those of all families */
    Strings configs;      /* the files that some family rewrites */
    const struct FamilyLists *lists;
} Catalog;

/* `rules` is the user's file and `family` the name they chose; either may be NULL. A rules file that names no
 * family defines an architecture, or else adds to every built-in family. */
const Catalog *catalog_load(Arena *arena, const char *rules, const char *family);

/* The same, with the text of the rules file. */
const Catalog *catalog_parse(Arena *arena, const char *rules, const char *text, size_t size,
                             const char *family);

/* Returns NULL if there is none. */
const Family *catalog_find(const Catalog *catalog, const char *name);

/* The family, with its architecture, that knows the Hugging Face model whose config.json is in `evidence`; or
 * NULL. */
const Family *catalog_for_config(Arena *arena, const Catalog *catalog, const Evidence *evidence);

/* All of them, the user's first. */
Families catalog_families(Arena *arena, const Catalog *catalog);

/* Those that may be taken for a checkpoint in this layout, with this pattern of shards; NULL stands for any.
 */
Families catalog_candidates(Arena *arena, const Catalog *catalog, const char *layout, const char *shards);

/* The candidates that have other files than DeepSpeed's, each as if it had those; see own_ranks.h. */
Families catalog_in_ranks(Arena *arena, const Catalog *catalog);

/* The family that as= names, without what the user adds to every source. Refuses an unknown name. */
const Family *catalog_target(Arena *arena, const Catalog *catalog, const char *as);
/* The same, but NULL for an unknown name. */
const Family *catalog_find_target(const Catalog *catalog, const char *as);

/* Generated from rules/ at build time; ends with a NULL name. */
extern const struct EmbeddedRules {
    const char *name;
    const char *text;
} embedded_rules[];
