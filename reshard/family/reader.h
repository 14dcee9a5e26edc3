/* Reading the values of a rules file, with every mistake reported at its line. */
#pragma once

#include "reshard/family/family.h"

typedef struct {
    const char *name;
    Object *root;
    Map lines;
    Map *phrases; /* by the address of a value: a base is read for every family, but parsed once */
} RulesFile;

typedef struct {
    const char *name;
    const char *place;
} FactUse;

typedef VECTOR(FactUse) FactUses;

typedef struct {
    Arena *arena;
    Family *family;        /* being filled in */
    const RulesFile *file; /* being read */
    FactUses *uses;        /* checked once every file is read */
} Reader;

const char *reader_place(const Reader *reader, const Object *value); /* "file:line" */
_Noreturn void reader_refuse(const Reader *reader, const Object *value, const char *format, ...)
    PRINTF_LIKE(3, 4);

/* Each returns `value` after checking its kind. `keys`, unless NULL, lists the allowed ones, between spaces.
 */
const Object *read_object(const Reader *reader, const Object *value, const char *keys);
const Object *read_list(const Reader *reader, const Object *value);

/* A member that must be there. */
Object *read_member(const Reader *reader, const Object *object, const char *key);

const char *read_text(const Reader *reader, const Object *value);
const char *read_pattern(const Reader *reader, const Object *value);
const char *read_fact(Reader *reader, const Object *value); /* a fact's name */
bool read_flag(const Reader *reader, const Object *value);  /* false for NULL */

/* The index of the value among `choices`, a list that ends in NULL; 0 for a NULL value. */
int read_choice(const Reader *reader, const Object *value, const char *const *choices);

/* A string is an expression and any other value a constant. NULL for NULL. */
const Expr *read_expr(Reader *reader, Object *value);

/* Each appends one text, or a list of them. */
void read_texts(const Reader *reader, const Object *value, Strings *texts);
void read_patterns(const Reader *reader, const Object *value, Strings *patterns);

/* Appends the members of an object, but for paths that already have a value. */
void read_assignments(Reader *reader, const Object *value, Assignments *assignments);

/* Appends a list of {"that": ..., "else": ...}. */
void read_checks(Reader *reader, const Object *value, Checks *checks);

/* Adds assignments, by the name of their file. */
void read_configs(Reader *reader, const Object *value, ConfigRewrites *configs);

/* Adds the "convert" section to `field`, a Conversion. */
void read_conversion(Reader *reader, Object *value, void *field);

/* Adds the "torch_dist" section to `field`, a TorchDistNames. */
void read_torch_dist(Reader *reader, Object *value, void *field);

/* Refuses a file that is anything but an object of known sections. */
void check_sections(const Reader *reader);

/* Adds the current file's sections to the family. */
void read_sections(Reader *reader);
