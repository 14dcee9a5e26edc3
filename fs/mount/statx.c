#include "fs/mount/statx.h"

#include <linux/fuse.h>
#include <sys/uio.h>
#include <unistd.h>

/* A program built with 3.17 also runs with 3.18. */
#if FUSE_VERSION >= FUSE_MAKE_VERSION(3, 17)

enum { OPCODE_STATX = 52, OPCODE_UNKNOWN = 0 };

static ssize_t read_request(int fd, void *buffer, size_t size, void *mount)
{
    (void)mount;
    ssize_t length = read(fd, buffer, size);
    struct fuse_in_header *header = buffer;
    if (length >= (ssize_t)sizeof *header && header->opcode == OPCODE_STATX)
        header->opcode = OPCODE_UNKNOWN;
    return length;
}

static ssize_t write_reply(int fd, struct iovec *pieces, int count, void *mount)
{
    (void)mount;
    return writev(fd, pieces, count);
}

bool statx_decline(struct fuse_session *fuse)
{
    static const struct fuse_custom_io io = {.read = read_request, .writev = write_reply};
    return fuse_version() != FUSE_MAKE_VERSION(3, 18) ||
           !fuse_session_custom_io(fuse, &io, fuse_session_fd(fuse));
}

#else

bool statx_decline(struct fuse_session *fuse)
{
    (void)fuse;
    return true;
}

#endif
