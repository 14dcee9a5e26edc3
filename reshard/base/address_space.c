#include "reshard/base/address_space.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static uint64_t limit(void)
{
    struct rlimit set;
    return getrlimit(RLIMIT_AS, &set) || set.rlim_cur == RLIM_INFINITY ? UINT64_MAX : set.rlim_cur;
}

static uint64_t in_use(void)
{
    char pages[32] = "";
    int fd = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return 0;
    ssize_t size = read(fd, pages, sizeof pages - 1);
    close(fd);
    return size > 0 ? strtoull(pages, NULL, 10) * (uint64_t)getpagesize() : 0;
}

uint64_t address_space_left(void)
{
    uint64_t most = limit();
    if (most == UINT64_MAX)
        return most;
    uint64_t used = in_use();
    return used < most ? most - used : 0;
}

void address_space_explain(char *message, size_t size)
{
    size_t used = strlen(message);
    if (limit() != UINT64_MAX)
        snprintf(message + used, size - used,
                 "; the address space is limited to %" PRIu64
                 " MiB and must hold the source's files, so raise "
                 "`ulimit -v`",
                 limit() >> 20);
}
