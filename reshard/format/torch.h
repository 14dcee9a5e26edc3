/* Files written by torch.save. */
#pragma once

#include "reshard/format/object.h"

typedef struct {
    Object *root;
    int protocol; /* the pickle's; names in it are spelled for this protocol */
} Document;

/* Parses a zip archive, stored or deflated, or the format before torch 1.6. Reads metadata only. Every tensor
 * is checked to lie within its storage. `name` is for messages. */
Document torch_read(Arena *arena, const Recipe *file, const char *name);

/* Lays out a zip archive. The bytes depend on nothing but the graph's content and its sharing of containers,
 * tensors and storages. Storages are placed on the CPU. Without `crc` their CRCs are zero. */
const Recipe *torch_write(Arena *arena, Document document, bool crc);

/* Parses a bare pickle. */
Document pickle_read(Arena *arena, const char *bytes, size_t size, const char *name);
