#include "reshard/scan/site.h"

#include <errno.h>
#include <limits.h>
#include <unistd.h>

enum { MAX_LINKS = 40 };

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

bool site_excludes(const Site *site, const char *path)
{
    FOR_EACH(excluded, site->excluded)
        if (path_within(*excluded, path) && !path_within(*excluded, site->root))
            return true;
    return false;
}

static bool fail(int code)
{
    errno = code;
    return false;
}

/* Puts the link's target in front of what is left to follow. */
static bool expand_link(Arena *arena, const char *link, const char **rest)
{
    char target[PATH_MAX];
    ssize_t size = readlink(link, target, sizeof target);
    if (size >= 0)
        *rest = arena_printf(arena, "%.*s%s", (int)size, target, *rest);
    return size >= 0;
}

static bool pass_gate(Arena *arena, const char *base, const char *folder, Resolved *resolved)
{
    struct stat gate;
    if (path_within(folder, base))
        return true;
    if (lstat(folder, &gate))
        return false;
    PUSH(arena, resolved->gates, (Resolved){.path = folder, .stat = gate});
    return true;
}

static bool follow(Arena *arena, const Site *site, const char *base, const char *path, Resolved *resolved)
{
    *resolved = (Resolved){.path = *path == '/' ? "/" : base};
    bool have_stat = false;
    for (int links = 0; *(path += strspn(path, "/"));) {
        const char *name = arena_copy(arena, path, strcspn(path, "/"));
        path += strlen(name);
        const char *folder = resolved->path;
        const char *next = strcmp(name, "..") ? path_join(arena, folder, name) : path_parent(arena, folder);
        if (site_excludes(site, next))
            return fail(ENOENT);
        if (!pass_gate(arena, base, folder, resolved) || lstat(next, &resolved->stat))
            return false;

        have_stat = !S_ISLNK(resolved->stat.st_mode);
        if (have_stat)
            resolved->path = next;
        else if (++links > MAX_LINKS)
            return fail(ELOOP);
        else if (!expand_link(arena, next, &path))
            return false;
        else if (*path == '/')
            resolved->path = "/";
    }
    return have_stat || !lstat(resolved->path, &resolved->stat);
}

bool site_resolve(Arena *arena, const Site *site, const char *base, const char *path, Resolved *resolved)
{
    if (follow(arena, site, base, path, resolved))
        return true;
    /* To take a failing disk for an absent file would change what a view holds. */
    if (errno != ENOENT && errno != ENOTDIR && errno != ELOOP && errno != ENAMETOOLONG && errno != EACCES)
        refuse_errno("cannot look for %s in %s", path, base);
    return false;
}
