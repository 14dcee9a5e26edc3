/* Files written by torch.save. */
#pragma once

#include "reshard/format/object.h"

enum { TORCH_PROTOCOL = 2 };

typedef struct {
    Object *root;
    int protocol; /* the pickle's; names in it are spelled for this protocol */
} Graph;

/* Parses a zip archive, stored or deflated, or the format before torch 1.6. Reads metadata only. Every tensor
 * is checked to lie within its storage. `name` is for messages. */
Graph torch_read(Arena *arena, const Recipe *file, const char *name);

/* The same for one of several files with much the same names and shapes, which are then stored once. */
Graph torch_read_interned(Arena *arena, Interner *interner, const Recipe *file, const char *name);

/* If it is a zip archive, asks storage for what torch_read() will need beside its directory. */
void torch_expect(Arena *arena, const Recipe *file);

/* As torch_read(), with the objects in `scratch`, but for the storages: these, and so any Logical of a
 * tensor, last as long as `arena`. */
Graph torch_read_storages(Arena *arena, Arena *scratch, const Recipe *file, const char *name);

typedef struct {
    const Recipe *recipe; /* as from zip_records(); NULL if the file is no zip archive that torch wrote */
    bool is_program;      /* TorchScript, which torch_read() refuses */
} TorchRecords;

/* Takes any file, and parses no pickle. Refuses an archive of torch's whose records cannot be found. */
TorchRecords torch_records(Arena *arena, const Recipe *file, const char *name);

/* Lays out a zip archive. The bytes depend on nothing but the graph's content and its sharing of containers,
 * tensors and storages. Storages are placed on the CPU. Without `crc` their CRCs are zero. */
const Recipe *torch_write(Arena *arena, Graph graph, bool crc);

/* The same in the first `first_size` bytes. Unless `other` is NULL, all the bytes are the archive of that
 * object, which must have the graph's storages in the same order. They are stored once. */
const Recipe *torch_write_twice(Arena *arena, Graph graph, Object *other, bool crc, uint64_t *first_size);

/* Parses a bare pickle. */
Graph pickle_read(Arena *arena, const char *bytes, size_t size, const char *name);
