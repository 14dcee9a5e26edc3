#include "reshard/store/site.h"

#include <errno.h>
#include <limits.h>
#include <unistd.h>

enum { MAX_LINKS = 40 };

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

const char *site_only_name(const Site *site, const char *folder)
{
    return strcmp(folder, site->root) ? NULL : site->descriptor ? site->descriptor : site->file;
}
