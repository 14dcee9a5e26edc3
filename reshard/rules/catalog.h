/* The families that a mount knows: the built-in ones, and the user's rules file. Immutable once loaded, but
 * for variant_family(). */
#pragma once

#include "reshard/rules/family.h"

typedef struct {
    Families families;          /* the user's first */
    Families targets;           /* those that as= names, without what the user adds to every source */
    const Family *any;          /* for a model that no family has rules for */
    const Family *any_in_ranks; /* the same in DeepSpeed's files */
    const Family *own;          /* the user's, if the rules file names a family */
    const Family *chosen;       /* if detection is to be skipped */

    /* The families that have other files than DeepSpeed's, each as if it had those; see own_ranks.h. */
    Families in_ranks;
    const Family *chosen_in_ranks; /* or NULL */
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

/* Whether the family is one that may be taken for a checkpoint in this layout. */
bool catalog_considers(const Catalog *catalog, const Family *family, const char *layout);

/* Generated from rules/ at build time; ends with a NULL name. */
extern const struct EmbeddedRules {
    const char *name;
    const char *text;
} embedded_rules[];
