/* Variables that let go of what they hold when their scope ends, and keep errno. Not for code that refuses.
 */
#pragma once

#include <dirent.h>
#include <errno.h>
#include <unistd.h>

#include "reshard/tree/engine.h"

#define SCOPED(kind) __attribute__((cleanup(drop_##kind)))

static inline void drop_fd(const int *fd)
{
    int kept = errno;
    if (*fd >= 0)
        close(*fd);
    errno = kept;
}

static inline void drop_dir(DIR **dir)
{
    int kept = errno;
    if (*dir)
        closedir(*dir);
    errno = kept;
}

static inline void drop_entry(Entry **entry)
{
    entry_release(*entry);
}

/* Takes a descriptor out of a scoped variable. */
static inline int take_fd(int *fd)
{
    int taken = *fd;
    *fd = -1;
    return taken;
}
