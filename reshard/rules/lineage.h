/* Rules files, and the order in which one inherits from others. */
#pragma once

#include "reshard/rules/parser.h"

/* What a user's family, or architecture, extends if it does not say. */
#define DEFAULT_BASE "deepspeed-files"
#define BASE_ARCHITECTURE "transformer"

typedef VECTOR(const RulesFile *) RulesFiles;

/* A file with "architecture" and no "family" is an architecture's. Of any other, refuses unknown sections. */
RulesFile *rules_file_parse(Arena *arena, const char *name, const char *text, size_t size);

/* The file that defines this name, or NULL. */
const RulesFile *rules_files_find(const RulesFiles *files, const char *name);
/* For messages: the architectures, or the families that can be detected, each after a space. */
const char *rules_files_names(Arena *arena, const RulesFiles *files);

/* Appends what `file` extends among `known`, and then `file`, each once. Read backwards, that puts every file
 * before its bases, and an earlier base before a later one. */
void lineage_add(Arena *arena, const RulesFiles *known, const RulesFile *file, RulesFiles *lineage);

/* Refuses unknown sections in the parser's file, which is an architecture's. */
void architecture_check(const Parser *parser);
/* The number of architectures that it extends, plus that of the settings that it adds to the base. */
size_t architecture_distance(const RulesFiles *lineage);
/* Adds an architecture, given with its bases before it, to the parser's family. */
void architecture_read(Parser *parser, const RulesFiles *lineage);
