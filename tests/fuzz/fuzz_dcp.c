/* A distributed checkpoint's .metadata. Chunks hold zeros, and are joined as a scan would join them. */
#include "reshard/format/dcp.h"
#include "reshard/tensor/chunks.h"
#include "tests/fuzz/harness.h"

static void check_tensor(Arena *arena, const DcpEntry *entry)
{
    VECTOR(Chunk) chunks = {0};
    uint64_t elements = 0;
    FOR_EACH(chunk, entry->chunks) {
        Shape size = dcp_chunk_shape(entry, chunk);
        elements += (uint64_t)shape_elements(&size);
        PUSH(arena, chunks, (Chunk){chunk->start, logical_zeros(arena, entry->dtype, &size)});
    }
    const Logical *whole =
        logical_of_chunks(arena, entry->dtype, &entry->shape, chunks.items, chunks.count, "input");
    require(shape_equal(&whole->shape, &entry->shape), "a joined tensor has the shape that was asked for");
    require(elements == (uint64_t)shape_elements(&entry->shape),
            "chunks hold as many elements as the tensor");
    require(recipe_size(logical_bytes(arena, whole)) == elements * entry->dtype->size, "all can be selected");
}

void fuzz(Arena *arena, const char *bytes, size_t size)
{
    DcpEntries entries = dcp_read_metadata(arena, recipe_literal(arena, bytes, size), "input");
    FOR_EACH(entry, entries) {
        FOR_EACH(chunk, entry->chunks)
            require(chunk->file[0] != '/' && !strstr(arena_printf(arena, "/%s/", chunk->file), "/../"),
                    "files lie within the folder");
        if (entry->dtype)
            check_tensor(arena, entry);
    }
}
