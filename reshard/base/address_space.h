/* The limit of `ulimit -v`, which schedulers set. It counts what is only reserved or mapped, such as stacks
 * and source files, so it is met long before memory is short. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* How many more bytes this process may map; UINT64_MAX if there is no limit. */
uint64_t address_space_left(void);

/* If there is a limit, appends it and the way out to a message that has room for `size` bytes. */
void address_space_explain(char *message, size_t size);
