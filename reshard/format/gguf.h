/* Writing GGUF, version 3. All numbers are little-endian, and a string is a u64 length and its bytes.
 *
 *     "GGUF" | u32 version | u64 tensors | u64 keys
 *     each key:      name | u32 type | value
 *     each tensor:   name | u32 axes | u64 sizes, innermost first | u32 type | u64 offset in the data
 *     the data, in which each tensor starts at a multiple of 32 bytes
 */
#pragma once

#include "reshard/format/object.h"

typedef enum { GGUF_UINT32 = 4, GGUF_INT32, GGUF_FLOAT32, GGUF_BOOL, GGUF_STRING, GGUF_ARRAY } GgufValueType;

/* Keys, or the items of an array, as the file holds them. */
typedef struct {
    Arena *arena;
    Buffer bytes;
    uint64_t count;
} GgufList;

/* Adds a key for a bool, a count, a float or a text. Refuses any other value. */
void gguf_add_value(GgufList *keys, const char *name, const Object *value);
void gguf_add_array(GgufList *keys, const char *name, GgufValueType type, const GgufList *items);

void gguf_append_text(GgufList *items, const char *text);
void gguf_append_int(GgufList *items, int32_t value);
void gguf_append_float(GgufList *items, float value);

typedef struct {
    const char *name;
    Shape shape;   /* in elements, outermost first */
    uint32_t type; /* ggml's number */
    const Recipe *data;
} GgufTensor;

/* That number for float32, float16 or bfloat16. */
uint32_t gguf_float_type(const DType *dtype);

/* `keys` has the bytes of so many. */
const Recipe *gguf_write(Arena *arena, const Recipe *keys, uint64_t key_count, const GgufTensor *tensors,
                         size_t count);
