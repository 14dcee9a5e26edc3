#include "fs/mount/point.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <sys/vfs.h>

#include "fs/base/fusermount.h"
#include "fs/base/pathname.h"
#include "fs/base/scope.h"

#ifndef FUSE_SUPER_MAGIC
#define FUSE_SUPER_MAGIC 0x65735546
#endif

static bool advise_unmount(const char *path, int code, const char *advice, Error *error)
{
    return error_set(error, code, "%s %s: %s%s %s", path, advice, geteuid() ? fusermount_name() : "umount",
                     geteuid() ? " -u" : "", path);
}

static bool is_mount_root(const char *path, const struct stat *folder)
{
    char above[PATH_MAX];
    struct stat parent;
    return !stat(pathname_parent(above, path), &parent) && parent.st_dev != folder->st_dev;
}

bool point_resolve(char out[PATH_MAX], const char *path, Error *error)
{
    /* Unlike stat(), statfs() is never answered from the kernel's memory of a daemon that has died. */
    struct statfs system;
    struct stat folder;
    if (statfs(path, &system) || stat(path, &folder) || !realpath(path, out)) {
        if (errno == ENOTCONN || errno == ECONNABORTED)
            return advise_unmount(path, errno, "is a dead mount, whose daemon has ended; clear it with",
                                  error);
        if (errno == ENOENT)
            return error_set(error, errno, "the mount point %s does not exist; create it with mkdir", path);
        return error_from_errno(error, "cannot use the mount point %s", path);
    }
    if (!S_ISDIR(folder.st_mode))
        return error_set(error, ENOTDIR, "the mount point %s is not a folder", path);
    if (system.f_type == FUSE_SUPER_MAGIC && is_mount_root(out, &folder))
        return advise_unmount(path, EBUSY, "is busy, already mounted on; choose another folder, or run",
                              error);
    return true;
}

/* Returns NULL if nothing more is known than what libfuse has printed. */
static const char *likely_cause(const char *point, bool for_others)
{
    SCOPED(fd) int device = open("/dev/fuse", O_RDWR | O_CLOEXEC);
    if (device < 0 && (errno == EACCES || errno == EPERM))
        return "this user may not open /dev/fuse; it usually has mode 0666, and a container needs --device "
               "/dev/fuse";
    if (device < 0)
        return "there is no /dev/fuse; run 'modprobe fuse', or start the container with --device /dev/fuse";
    if (!geteuid())
        return "mounting seems not to be permitted here; a container needs --cap-add SYS_ADMIN";
    if (!fusermount_is_reachable())
        return "fusermount3 is not installed; it is in the package fuse3";
    if (access(point, W_OK))
        return "a mount point must be writable by the user who mounts; choose a folder of your own";
    return for_others ? "allow_other and allow_root need the line user_allow_other in /etc/fuse.conf" : NULL;
}

bool point_explain_failure(const char *point, bool for_others, Error *error)
{
    const char *cause = likely_cause(point, for_others);
    return error_set(error, EIO, "cannot mount on %s: %s. Without FUSE, use 'ckptfs export'", point,
                     cause ? cause : "FUSE refused, for the reason above");
}
