/* The format that torch.save wrote before 1.6, and still does with _use_new_zipfile_serialization=False.
 *
 *   five pickles:  a magic number, 1001, facts about the host, the object, the list of storage keys
 *   for each key:  its number of elements in 8 bytes, then the elements
 */
#pragma once

#include "reshard/format/torch.h"

Graph legacy_read(Arena *arena, const Recipe *file, const char *name);
