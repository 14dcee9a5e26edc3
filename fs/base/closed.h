/* Making real files and folders that let in nobody whom their originals shut out. */
#pragma once

#include <stdbool.h>
#include <sys/stat.h>

/* The mode to create a copy of `original` with. It is safe whichever group the copy gets. */
mode_t closed_mode(const struct stat *original);

/* Where the original's group may read more or less than others, gives a new copy that group and then the rest
 * of the mode, less `mask`. A copy that cannot have the group stays as it is. */
void closed_give_group(int fd, const struct stat *original, mode_t mask);

/* Whether the mode of `copy` grants someone an `access` (R_OK or X_OK) that the original's does not. */
bool closed_is_wider(const struct stat *copy, const struct stat *original, int access);

/* Takes from `file` the rights of those to whom `other` does not grant `access`. */
void closed_narrow(struct stat *file, const struct stat *other, int access);
