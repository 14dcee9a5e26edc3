/* The safetensors format. A file is a DICT of tensors, whose `state` holds the notes of its __metadata__. */
#pragma once

#include "reshard/format/object.h"

/* Returns a DICT of tensors, in the order of their data. Reads the header only. */
Object *safetensors_read(Arena *arena, const Recipe *file, const char *name);

/* If it is such a file, asks storage for its header. */
void safetensors_expect(const Recipe *file);

/* Refuses a file that is cut off, or whose header is not JSON. Unlike safetensors_read(), it allows any type.
 */
void safetensors_check_length(Arena *arena, const Recipe *file, const char *name);

/* Gives `tensors` those notes of `source` that it lacks. A source of another format has none. */
void safetensors_inherit(Arena *arena, Object *tensors, const Object *source);

/* The format allows no gaps, so it is their order that aligns the tensors. Among equals the order stays. */
typedef enum {
    WIDER_TYPES_FIRST,
    ROUNDER_SIZES_FIRST, /* so that nearly all stay in order, whatever their types */
} TensorOrder;

/* `tensors` maps names to contiguous tensors that fill their storages. The note "format" is "pt" unless it is
 * given. */
const Recipe *safetensors_write(Arena *arena, const Object *tensors, TensorOrder order);
