/* Whole reads and writes, and descriptors that close at the end of their scope. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Both set errno on failure; a file that ends early is EIO. */
bool read_exactly(int fd, void *out, size_t size, uint64_t offset);
bool write_exactly(int fd, const void *bytes, size_t size, uint64_t offset);

/* Accepts a negative descriptor, and keeps errno. */
void close_scoped(const int *fd);
#define SCOPED_FD __attribute__((cleanup(close_scoped)))
