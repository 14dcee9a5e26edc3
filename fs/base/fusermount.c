#include "fs/base/fusermount.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/base/pathname.h"

static const char *search_path(void)
{
    const char *path = getenv("PATH");
    return path ? path : "/bin:/usr/bin";
}

static bool is_in(const char *folders, const char *name)
{
    while (*folders) {
        size_t length = strcspn(folders, ":");
        char program[PATH_MAX];
        snprintf(program, sizeof program, "%.*s/%s", (int)length, folders, name);
        if (!access(program, X_OK))
            return true;
        folders += length + (folders[length] == ':');
    }
    return false;
}

bool fusermount_is_reachable(void)
{
    return is_in("/usr/bin", "fusermount3") || is_in(search_path(), "fusermount3");
}

static bool has_only_the_old_one(void)
{
    return !fusermount_is_reachable() && is_in(search_path(), "fusermount");
}

const char *fusermount_name(void)
{
    return has_only_the_old_one() ? "fusermount" : "fusermount3";
}

void fusermount_make_reachable(void)
{
    char program[PATH_MAX];
    char bin[PATH_MAX];
    char libexec[PATH_MAX];
    char *path;
    if (has_only_the_old_one() && realpath("/proc/self/exe", program) &&
        pathname_join(libexec, pathname_parent(bin, program), "../libexec", &(Error){0}) &&
        is_in(libexec, "fusermount3") && asprintf(&path, "%s:%s", search_path(), libexec) >= 0) {
        setenv("PATH", path, 1);
        free(path);
    }
}
