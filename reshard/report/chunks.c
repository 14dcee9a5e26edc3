#include "reshard/report/chunks.h"

#include <inttypes.h>

#include "reshard/base/path.h"
#include "reshard/format/diagnose.h"

bool chunks_is_metadata(const char *name)
{
    return !strcmp(path_base(name), ".metadata");
}

/* A chunk that was saved as safetensors has the length of its bare elements. */
static bool is_archive(const DcpEntry *entry, const DcpChunk *chunk)
{
    if (!entry->dtype)
        return !chunk->encoding;
    Shape shape = dcp_chunk_shape(entry, chunk);
    return !chunk->encoding && chunk->length != (uint64_t)shape_elements(&shape) * entry->dtype->size;
}

Chunks chunks_list(Arena *arena, Source *metadata)
{
    Chunks chunks = {.arena = arena, .metadata = metadata};
    DcpEntries entries = dcp_read_metadata(arena, recipe_source(arena, metadata), source_name(metadata));
    FOR_EACH(entry, entries)
        FOR_EACH(place, entry->chunks)
            if (is_archive(entry, place))
                PUSH(arena, chunks.all, (StoredChunk){entry, place});
    return chunks;
}

static const char *beside(Arena *arena, const char *path, const char *name)
{
    return path_join(arena, path_parent(arena, path), name);
}

const Recipe *chunk_open(Arena *arena, Chunks *chunks, const StoredChunk *chunk, const char **name)
{
    const DcpChunk *place = chunk->place;
    const char *file_name = beside(arena, source_name(chunks->metadata), place->file);
    const Recipe *file = map_get(&chunks->files, place->file);
    if (!file) {
        const char *path = beside(arena, source_path(chunks->metadata), place->file);
        file = recipe_source(chunks->arena, source_open(chunks->arena, path, file_name));
        map_set(chunks->arena, &chunks->files, place->file, (void *)file);
    }
    uint64_t size = recipe_size(file);
    if (place->offset > size || place->length > size - place->offset)
        refuse_cut_off(file_name, "its %" PRIu64 " bytes do not hold all its chunks", size);
    *name = dcp_chunk_name(arena, file_name, chunk->entry->name, place->offset);
    return recipe_slice(arena, file, place->offset, place->length);
}
