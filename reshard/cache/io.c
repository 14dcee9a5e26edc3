#include "reshard/cache/io.h"

#include <errno.h>
#include <unistd.h>

static bool advance(ssize_t moved, size_t *done)
{
    if (moved == 0)
        errno = EIO;
    if (moved > 0)
        *done += (size_t)moved;
    return moved > 0 || errno == EINTR;
}

bool read_exactly(int fd, void *out, size_t size, uint64_t offset)
{
    for (size_t done = 0; done < size;)
        if (!advance(pread(fd, (char *)out + done, size - done, (off_t)(offset + done)), &done))
            return false;
    return true;
}

bool write_exactly(int fd, const void *bytes, size_t size, uint64_t offset)
{
    for (size_t done = 0; done < size;)
        if (!advance(pwrite(fd, (const char *)bytes + done, size - done, (off_t)(offset + done)), &done))
            return false;
    return true;
}

void close_scoped(const int *fd)
{
    int cause = errno;
    if (*fd >= 0)
        close(*fd);
    errno = cause;
}
