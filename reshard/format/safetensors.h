/* The safetensors format. */
#pragma once

#include "reshard/format/object.h"

/* Returns a DICT of tensors, in the order of their data. Reads the header only. */
Object *safetensors_read(Arena *arena, const Recipe *file, const char *name);

/* `tensors` maps names to contiguous tensors that fill their storages. Wider types are placed first; among
 * those of one width the order stays. */
const Recipe *safetensors_write(Arena *arena, const Object *tensors);
