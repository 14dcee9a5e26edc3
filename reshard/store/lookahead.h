/* Asking storage for the headers of many files at once, so that the waits for them overlap. */
#pragma once

#include "reshard/store/folder.h"

/* Call it before opening these files to parse them. Once files with names like theirs have been parsed, it
 * also takes in the next such files of the listing, a few for each of those. It passes over a file that it
 * cannot read. */
void lookahead_headers(Folder *folder, const char *const *paths, size_t count);
