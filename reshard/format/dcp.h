/* The format of torch.distributed.checkpoint. `.metadata` is a bare pickle of
 *
 *   Metadata(state_dict_metadata  {name: TensorStorageMetadata(properties, size, chunks) or
 * BytesStorageMetadata} planner_data         {name: the keys that led to it in the nested state dict}
 *            storage_data         {MetadataIndex(name, offset): _StorageInfo(relative_path, offset, length)})
 *
 * and each of those ranges of a `*.distcp` file is a whole torch.save archive, of one chunk or one object.
 */
#pragma once

#include "reshard/format/torch.h"

typedef struct {
    const int64_t *start; /* in the tensor, by axis */
    const int64_t *size;
    const char *file; /* relative, and with no ".." */
    uint64_t offset;
    uint64_t length;
    const char *encoding; /* what else was done to the archive, such as "stream.zstd/1"; usually NULL */
} DcpChunk;

typedef struct {
    const char *name;
    Objects path;       /* strings for dicts and numbers for lists; just the name if none was recorded */
    const DType *dtype; /* NULL for an object, which has one chunk */
    Shape shape;
    VECTOR(DcpChunk) chunks; /* without the empty ones; not checked against the shape or each other */
} DcpEntry;

typedef VECTOR(DcpEntry) DcpEntries;

Shape dcp_chunk_shape(const DcpEntry *entry, const DcpChunk *chunk);

/* What messages call the archive at this offset of a file. */
const char *dcp_chunk_name(Arena *arena, const char *file, const char *entry, uint64_t offset);

/* Parses `.metadata`. The result takes far less memory than the pickle, which is freed. */
DcpEntries dcp_read_metadata(Arena *arena, const Recipe *file, const char *name);

/* The same file for these entries. Their paths are not written. */
const Recipe *dcp_write_metadata(Arena *arena, const DcpEntries *entries);
