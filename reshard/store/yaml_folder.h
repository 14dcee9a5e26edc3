/* A folder of YAML files that make one configuration together, as GPT-NeoX saves beside its shards. A rules
 * file names one with a final slash, and its keys with underscores, however the files spell them. A setting
 * that is a list is given as its text in JSON, so that a pattern can look into it at any depth.
 */
#pragma once

#include "reshard/format/text/yaml.h"
#include "reshard/store/folder.h"

typedef struct {
    const char *path; /* relative to the checkpoint's folder */
    const Recipe *bytes;
    Yaml yaml; /* empty unless the file is YAML or JSON */
} YamlFile;

typedef struct YamlFolder {
    VECTOR(YamlFile) files;
} YamlFolder;

static inline bool is_yaml_folder(const char *path)
{
    return *path && path[strlen(path) - 1] == '/';
}

static inline bool yaml_has_settings(const Yaml *yaml)
{
    return object_is_mapping(yaml->root) && yaml->root->members.count;
}

/* The name that rules files have for a file's key. */
const char *yaml_setting_name(Arena *arena, const Object *key);

/* Whether a file of this name in such a folder holds settings. */
bool is_yaml_file(const char *name);

/* Enters the folder among the neighbours, with the settings of all its files as the content. NAME/ and
 * ../NAME/ both mean the one in the tag or, only if there is none, the one beside it: that may be of another
 * run, so it never fills in what the tag's own leaves out. */
void yaml_folder_read(Folder *folder, const char *path);
