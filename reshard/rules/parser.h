/* Reading the values of a rules file, with every mistake reported at its line. */
#pragma once

#include <stddef.h>

#include "reshard/format/words.h"
#include "reshard/rules/family.h"

typedef struct {
    const char *name;
    const char *defines; /* the name of its family or architecture; NULL if it only adds to others */
    bool is_architecture;
    Object *root;
    Map *parsed;        /* by the address of a value: a base is read for every family, but parsed once */
    Map *mentions;      /* the facts that its expressions use */
    Strings *read_keys; /* the paths in configurations and shards that they read */
    bool is_users;
    struct Canonical *canonical; /* of an architecture, once it has been read */
} RulesFile;

typedef struct {
    const char *name;
    const char *place;
} FactUse;

typedef VECTOR(FactUse) FactUses;

typedef struct {
    Arena *arena;
    Family *family;         /* being filled in */
    const RulesFile *file;  /* being read */
    FactUses *uses;         /* checked against `defined` once every file is read */
    Map *defined;           /* every fact that some family defines */
    const char *frameworks; /* their names, each after a space */
} Parser;

const char *parser_place(const Parser *parser, const Object *value); /* "file:line" */
_Noreturn void parser_refuse(const Parser *parser, const Object *value, const char *format, ...)
    PRINTF_LIKE(3, 4);

/* Each returns `value` after checking its kind, or an empty one for NULL. `keys`, unless NULL, lists the
 * allowed ones, between spaces. */
const Object *read_object(const Parser *parser, const Object *value, const char *keys);
const Object *read_list(const Parser *parser, const Object *value);

/* A member that must be there. */
Object *read_member(const Parser *parser, const Object *object, const char *key);

const char *read_text(const Parser *parser, const Object *value);
const char *read_pattern(const Parser *parser, const Object *value);
const char *read_fact(Parser *parser, const Object *value); /* a fact's name */
bool read_flag(const Parser *parser, const Object *value);  /* false for NULL */

/* The index of the value among `choices`, a list that ends in NULL; 0 for a NULL value. */
int read_choice(const Parser *parser, const Object *value, const char *const *choices);

/* A string is an expression and any other value a constant. NULL for NULL. */
const Expr *read_expr(Parser *parser, Object *value);

/* Each appends one text, or a list of them; nothing for NULL. */
void read_texts(const Parser *parser, const Object *value, Strings *texts);
void read_patterns(const Parser *parser, const Object *value, Strings *patterns);

/* Appends the members of an object, which may be NULL, except for paths that already have a value. */
void read_assignments(Parser *parser, const Object *value, Assignments *assignments);

/* Does nothing if an earlier file has defined the fact. */
void define_fact(Parser *parser, const char *name, const Expr *expr);

/* How a tensor is cut: all of a rule but its patterns, condition and shape. */
Rule read_rule(Parser *parser, const Object *json);
/* The members "only", "harmless", "unknown" and `read_by_facts` of an object. */
KeyList read_key_list(Parser *parser, const Object *json, const char *configuration,
                      const char *read_by_facts);
/* Adds a rule for each of the canonical tensors, or runs of them, that an entry of a name map can hold. */
void derive_rules(Parser *parser, const NameRule *name, const CanonicalRules *tensors);

/* ---- Sections ---- */

/* Adds one member of an object to a field of the family. A family's own file is read before those it extends,
 * so a list appends and a single value keeps the first. */
typedef void ReadSection(Parser *parser, Object *value, void *field);

/* A table of these ends with a NULL key. Those with no function are read elsewhere, or are for people. */
typedef struct {
    const char *key;
    ReadSection *read;
    size_t field;
} Section;

#define FIELD(name) offsetof(Family, name)

/* Does nothing if the object lacks it. */
void read_section(Parser *parser, const Object *json, const Section *section);
/* Refuses anything but an object of these sections, and reads them unless the parser has no family. */
void read_sections(Parser *parser, const Object *json, const Section *sections);

extern const Section family_sections[];

/* Reads only the sections of the parser's file that name a family's files. */
void read_outline(Parser *parser);

ReadSection section_text, section_flag, section_texts, section_patterns, section_facts, section_checks,
    section_tensors, section_assignments, section_configs, section_names, section_convert, section_torch_dist;
