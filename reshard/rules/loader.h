/* Reading families from their files. A mount needs few of them, so each is read on first use. */
#pragma once

#include <pthread.h>

#include "reshard/rules/lineage.h"

typedef struct {
    Arena *arena;
    RulesFiles built_in; /* the families */
    RulesFiles architectures;
    Buffer frameworks;
    Map defined;
    FactUses uses;
    pthread_mutex_t lock; /* over all of this, once the catalog is loaded */
} RulesLoader;

/* What one family is read from. */
typedef struct FamilyFiles {
    RulesLoader *loader;
    const RulesFile *file;
    RulesFiles lineage, architecture;
    const Family *outline; /* its name, layout, shards, weights, weight_files and configs, and no more */
    Object *model_types;   /* NULL but in a variant: those of all its family's variants */
    const Family *family;  /* once it is read */
} FamilyFiles;

/* Parses the built-in files. */
RulesLoader *loader_new(Arena *arena);
Parser loader_parser(RulesLoader *loader, Family *family, const RulesFile *file);

/* The family that `file` defines. It extends `base` after all that the file does, and `additions` come before
 * the file; either may be NULL. */
FamilyFiles *family_files(RulesLoader *loader, const RulesFile *file, const RulesFile *base,
                          const RulesFile *additions);

/* Any thread may call it. */
const Family *family_read(FamilyFiles *files);
