/* YAML as PyYAML's FullLoader reads it, which is how GPT-NeoX reads its configuration: the scalars of YAML
 * 1.1, tags, anchors, aliases and merge keys, and the last of duplicate keys.
 *
 * Where objects differ from Python's: a key is always its text; a date, bytes or a Python name is its text;
 * an integer past 64 bits is a FLOAT. And 1e-5 is a FLOAT. PyYAML wants 1.0e-5, and otherwise returns a
 * string that no job accepts for a number.
 */
#pragma once

#include "reshard/format/object.h"

/* A range of the text, in bytes. That of a value includes its tag and anchor. */
typedef struct {
    size_t begin, end;
} YamlSpan;

typedef struct {
    const char *key;
    const Object *value;
    YamlSpan span; /* of the value */
} YamlEntry;

typedef struct {
    const Object *value;
    YamlSpan span;
    size_t anchor; /* where the value that it repeats begins */
} YamlAlias;

typedef struct {
    const char *name; /* for messages */
    const char *text;
    size_t size;
    Object *root; /* an alias shares the object of its anchor */

    /* For editing. */
    VECTOR(YamlEntry) entries; /* those written in the root mapping itself, duplicates too */
    VECTOR(YamlAlias) aliases;
    size_t first_key;    /* where another key may be put */
    size_t first_column; /* of that key */
    bool is_flow;        /* the root is written in braces */
} Yaml;

/* `text` is one document in UTF-8; it and `name` must last as long as the result. An error is refused with
 * `name`, line and column. So is a document whose aliases expand past the limits. */
Yaml yaml_read(Arena *arena, const char *text, size_t size, const char *name);

/* The text with these members of the root mapping, which must not be empty, set or added. Every other value
 * and all comments stay; if that cannot be done, it refuses. */
Buffer yaml_edit(Arena *arena, const Yaml *yaml, const Object *changes);

/* A document of nested mappings in block style, with any other value on its key's line. */
const char *yaml_write(Arena *arena, const Object *root);

/* ---- yaml_scalar.c ---- */

/* The value of a scalar with neither quotes nor a tag. */
Object *yaml_plain_scalar(Arena *arena, const char *text);

/* The value of a scalar whose tag is !!`type`; NULL if the text is no such value. */
Object *yaml_typed_scalar(Arena *arena, const char *text, const char *type);
