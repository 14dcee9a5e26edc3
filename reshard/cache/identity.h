/* What it takes, beside its device, inode, size and times, to know that a file is one that was seen before.
 *
 * Those five are enough only where a clock sets the ctime at every change. An image stores whatever times its
 * builder chose, a FUSE daemon reports what it likes, and Linux reuses device numbers. docs/performance.md
 * has the table.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>

/* Both numbers are 0 where stat data is enough. */
typedef struct {
    uint64_t place;  /* differs for each mount on each host and, unless it is lasting, for each path */
    uint64_t proof;  /* two files with equal stat data and equal proofs hold the same bytes */
    bool is_lasting; /* whether a later process can arrive at the same proof */
} Identity;

/* Of an open file or folder. What cannot be found out only makes the identity last less long. Thread-safe. */
Identity identity_of(int fd, const char *path, const struct stat *status);
