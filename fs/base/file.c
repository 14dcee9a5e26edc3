#include "fs/base/file.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/param.h>

#include "fs/base/scope.h"

typedef struct {
    int fd;
    off_t offset;
    const char *name;
} OpenFile;

static bool write_pieces(void *context, const struct iovec *pieces, int count, Error *error)
{
    OpenFile *file = context;
    size_t done = 0; /* of the first piece, after a short write */
    while (count) {
        ssize_t written = done ? pwrite(file->fd, (const char *)pieces->iov_base + done,
                                        pieces->iov_len - done, file->offset)
                               : pwritev(file->fd, pieces, MIN(count, IOV_MAX), file->offset);
        if (written < 0 && errno == EFAULT)
            return error_set(error, ESTALE, "a source of %s was cut short while being read", file->name);
        if (written < 0)
            return error_from_errno(error, "cannot write %s", file->name);
        file->offset += written;
        for (done += (size_t)written; count && done >= pieces->iov_len; pieces++, count--)
            done -= pieces->iov_len;
    }
    return true;
}

bool file_write_range(Runtime *runtime, const Entry *entry, uint64_t offset, size_t size, int fd,
                      const char *name, Error *error)
{
    OpenFile file = {fd, (off_t)offset, name};
    return !size || recipe_read(runtime, &entry->content, offset, size, write_pieces, &file, error);
}

int file_publish(int from_folder, const char *from, int to_folder, const char *to)
{
    if (!renameat2(from_folder, from, to_folder, to, RENAME_NOREPLACE))
        return 0;
    if (errno != EINVAL && errno != ENOSYS)
        return -1;
    if (!linkat(from_folder, from, to_folder, to, 0))
        return unlinkat(from_folder, from, 0);
    /* A folder, or a file system with no hard links: looking first is the best that is left. */
    struct stat existing;
    if (!fstatat(to_folder, to, &existing, AT_SYMLINK_NOFOLLOW))
        errno = EEXIST;
    else if (errno == ENOENT)
        return renameat(from_folder, from, to_folder, to);
    return -1;
}

int file_sync_folder(int folder)
{
    SCOPED(fd) int readable = openat(folder, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    /* Some file systems have nothing to do for a folder, and say EINVAL. */
    return readable < 0 || (fsync(readable) && errno != EINVAL) ? -1 : 0;
}
