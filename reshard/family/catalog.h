/* The families that a mount knows: the built-in ones, and the user's rules file. Immutable once loaded. */
#pragma once

#include "reshard/family/family.h"

typedef struct {
    VECTOR(const Family *) families; /* the user's first */
    VECTOR(const Family *) targets;  /* those that as= names, without what the user adds to every source */
    const Family *own;               /* the user's, if the rules file names a family */
    const Family *chosen;            /* if detection is to be skipped */
} Catalog;

/* `rules` is the user's file and `family` the name they chose; either may be NULL. A rules file that names no
 * family adds to every built-in one. */
const Catalog *catalog_load(Arena *arena, const char *rules, const char *family);

/* The same, with the text of the rules file. */
const Catalog *catalog_parse(Arena *arena, const char *rules, const char *text, size_t size,
                             const char *family);

/* Returns NULL if there is none. */
const Family *catalog_find(const Catalog *catalog, const char *name);

/* Whether the family is one that may be taken for a checkpoint in this layout. */
bool catalog_considers(const Catalog *catalog, const Family *family, const char *layout);

/* Generated from rules/ at build time; ends with a NULL name. */
extern const struct EmbeddedRules {
    const char *name;
    const char *text;
} embedded_rules[];
