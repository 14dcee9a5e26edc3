#include "fs/base/pathname.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

bool pathname_join(char out[PATH_MAX], const char *folder, const char *name, Error *error)
{
    bool slash = *folder && *name && strcmp(folder, "/") != 0;
    return snprintf(out, PATH_MAX, "%s%s%s", folder, slash ? "/" : "", name) < PATH_MAX ||
           error_set(error, ENAMETOOLONG, "the path of %.255s is too long", name);
}

const char *pathname_last(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

char *pathname_parent(char out[PATH_MAX], const char *path)
{
    int length = (int)(pathname_last(path) - path);
    snprintf(out, PATH_MAX, "%.*s", length > 1 ? length - 1 : length, path);
    return out;
}

/* Follows one more name from a resolved folder. */
static bool resolve_step(char folder[PATH_MAX], const char *name, Error *error)
{
    char joined[PATH_MAX];
    if (!pathname_join(joined, folder, name, error))
        return false;
    if (realpath(joined, folder))
        return true;
    if (errno != ENOENT || !strcmp(name, ".."))
        return error_from_errno(error, "%s", joined);
    memcpy(folder, joined, sizeof joined);
    return true;
}

bool pathname_resolve(char out[PATH_MAX], const char *path, Error *error)
{
    char names[PATH_MAX];
    if (!pathname_join(names, "", path, error))
        return false;
    if (!realpath(*path == '/' ? "/" : ".", out))
        return error_from_errno(error, "cannot find the working folder");
    char *rest;
    for (char *name = strtok_r(names, "/", &rest); name; name = strtok_r(NULL, "/", &rest))
        if (strcmp(name, ".") != 0 && !resolve_step(out, name, error))
            return false;
    return true;
}

bool pathname_within(const char *path, const char *folder)
{
    size_t length = strcmp(folder, "/") ? strlen(folder) : 0;
    return !strncmp(path, folder, length) && (path[length] == '/' || !path[length]);
}

bool pathname_make_folder(const char *path, Error *error)
{
    for (const char *end = path; *end;) {
        end = strchrnul(end + 1, '/');
        char folder[PATH_MAX];
        snprintf(folder, sizeof folder, "%.*s", (int)(end - path), path);
        struct stat existing;
        if (stat(folder, &existing) && mkdir(folder, 0777) && errno != EEXIST)
            return error_from_errno(error, "cannot create %s", folder);
    }
    return true;
}
