/* Asking storage for the headers of many files at once, so that the waits for them overlap. */
#pragma once

#include "reshard/store/folder.h"

/* Call it before opening these files to parse them. It also prefetches the next files of the listing whose
 * names differ only in their digits, a few for each such file parsed so far. It skips a file that it cannot
 * read. */
void lookahead_headers(Folder *folder, const char *const *paths, size_t count);
