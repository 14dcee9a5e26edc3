#include "fs/base/closed.h"

#include <unistd.h>

/* What the group and the others of a file whose group is `group` are sure to be allowed on `file`. */
static mode_t assured(const struct stat *file, gid_t group)
{
    mode_t both = file->st_mode >> 3 & file->st_mode & 7;
    return file->st_gid == group ? file->st_mode & 077 : both << 3 | both;
}

mode_t closed_mode(const struct stat *original)
{
    mode_t own = S_ISDIR(original->st_mode) ? S_IRWXU : S_IRUSR | S_IWUSR;
    /* The right to write reveals nothing, and is left to the umask. */
    return own | (original->st_mode & (S_IRWXU | S_IWGRP | S_IWOTH | assured(original, (gid_t)-1)));
}

void closed_give_group(int fd, const struct stat *original, mode_t mask)
{
    mode_t closed = closed_mode(original);
    mode_t whole = closed | (original->st_mode & 0777);
    struct stat copy;
    if (whole != closed && !fchown(fd, (uid_t)-1, original->st_gid) && !fstat(fd, &copy) &&
        copy.st_gid == original->st_gid)
        fchmod(fd, (copy.st_mode & S_ISGID) | (whole & ~mask));
}

bool closed_is_wider(const struct stat *copy, const struct stat *original, int access)
{
    return copy->st_mode & (mode_t)access * 011 & ~assured(original, copy->st_gid);
}

void closed_narrow(struct stat *file, const struct stat *other, int access)
{
    mode_t granted = assured(other, file->st_gid);
    if (!(granted >> 3 & (mode_t)access))
        file->st_mode &= ~(mode_t)S_IRWXG;
    if (!(granted & (mode_t)access))
        file->st_mode &= ~(mode_t)S_IRWXO;
}
