/* The settings of a YAML file: the scalars of its top-level mapping, and where in the text they stand.
 * A list is given as its text. */
#pragma once

#include "reshard/format/object.h"

typedef struct {
    const char *key;
    Object *value;     /* an INT, FLOAT, BOOL, NONE or STRING */
    size_t begin, end; /* of the value, in bytes */
} YamlSetting;

typedef struct {
    VECTOR(YamlSetting) settings;
    bool has_keys;
    size_t first_key;    /* in bytes: where another key may be put */
    size_t first_column; /* of that key */
    bool is_flow;        /* written in braces */
} Yaml;

/* `text` is UTF-8. A syntax error is refused with `name`, line and column. */
Yaml yaml_read(Arena *arena, const char *text, size_t size, const char *name);
