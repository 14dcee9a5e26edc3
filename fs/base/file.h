/* Making real files out of virtual ones. */
#pragma once

#include "reshard/tree/engine.h"

enum { FILE_RANGE_BYTES = 2 << 20 }; /* how much to copy at a time */

/* Writes a range of `entry`, of at most FILE_RANGE_BYTES, at the same offset of `fd`. `name` is for messages.
 */
bool file_write_range(Runtime *runtime, const Entry *entry, uint64_t offset, size_t size, int fd,
                      const char *name, Error *error);

/* Renames without replacing anything, on NFS too. Returns as renameat() does, with EEXIST for a taken name.
 */
int file_publish(int from_folder, const char *from, int to_folder, const char *to);

/* Makes a folder's names durable. The descriptor may be an O_PATH one. Returns as fsync() does. */
int file_sync_folder(int folder);
