#include "reshard/base/path.h"

#include <stdio.h>
#include <string.h>

const char *path_join(Arena *arena, const char *folder, const char *name)
{
    if (!*name || !strcmp(name, "."))
        return folder;
    if (!*folder || *name == '/')
        return name;
    return arena_printf(arena, "%s%s%s", folder, folder[strlen(folder) - 1] == '/' ? "" : "/", name);
}

const char *path_parent(Arena *arena, const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? arena_copy(arena, path, slash == path ? 1 : (size_t)(slash - path)) : "";
}

const char *path_base(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

bool path_is_above(const char *path)
{
    return !strncmp(path, "../", 3);
}

const char *path_within(const char *folder, const char *path)
{
    size_t size = strcmp(folder, "/") ? strlen(folder) : 0;
    if (strncmp(folder, path, size) != 0 || (path[size] && path[size] != '/'))
        return NULL;
    return path + size + (path[size] == '/');
}

Alias alias_of(int fd)
{
    Alias alias;
    snprintf(alias.path, sizeof alias.path, "/proc/self/fd/%d", fd);
    return alias;
}
