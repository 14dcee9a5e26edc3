/* What readers and writers often do with the objects of templates and configuration files. */
#pragma once

#include "reshard/format/object.h"

/* Whether it is a string that the pattern matches. */
bool object_matches(const Object *object, const char *pattern);

/* A LIST of these strings. */
Object *object_strings(Arena *arena, const Strings *texts);

/* Puts a new, empty container under `key`, and returns it. */
Object *object_add(Arena *arena, Object *object, const char *key, ObjectKind kind);

/* As object_set(), but only if the object has that key. */
void object_replace(Arena *arena, Object *object, const char *key, Object *value);

/* Puts each member of `from` in `mapping`, and returns that. */
Object *object_update(Arena *arena, Object *mapping, const Object *from);
