/* Read-only file mappings that cannot kill the process.
 *
 * Touching a page that was truncated away, or that storage cannot deliver, raises SIGBUS. The handler marks
 * the mapping as broken and replaces it with zeros, so that the interrupted code runs to its end on whatever
 * thread it is. Whoever has touched a mapping must therefore ask mapping_is_broken() before trusting the
 * result.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct Mapping Mapping;

/* `size` is not 0. Returns NULL with errno set. The descriptor may be closed afterwards. */
Mapping *mapping_open(int fd, size_t size);
void mapping_close(Mapping *mapping); /* accepts NULL */

const char *mapping_bytes(const Mapping *mapping);
bool mapping_is_broken(const Mapping *mapping);

/* Bytes handed to a system call cannot be taken back. So between these two calls, which do not nest, no other
 * thread replaces a mapping that was not yet broken after the first. */
void mappings_pin(Mapping *const *mappings, size_t count);
void mappings_unpin(void);
