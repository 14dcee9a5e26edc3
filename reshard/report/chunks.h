/* Every chunk of a distributed checkpoint, be it of the model, of the optimizer or of anything else. */
#pragma once

#include "reshard/format/dcp.h"

typedef struct {
    const DcpEntry *entry;
    const DcpChunk *place;
} StoredChunk;

typedef struct {
    Arena *arena;
    const Source *metadata;
    VECTOR(StoredChunk) all; /* but for those that are not stored as archives of torch.save */
    Map files;               /* those opened so far, by path */
} Chunks;

bool chunks_is_metadata(const char *name);

/* Parses the metadata, and opens no other file. */
Chunks chunks_list(Arena *arena, Source *metadata);

/* The chunk's archive, and what messages call it. */
const Recipe *chunk_open(Arena *arena, Chunks *chunks, const StoredChunk *chunk, const char **name);
