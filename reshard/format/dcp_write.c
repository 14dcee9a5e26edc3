/* `.metadata` is emitted straight from the entries: as objects, a chunk would take ten times its bytes. */
#include "reshard/format/dcp.h"
#include "reshard/format/pickle/emitter.h"

static const char METADATA[] = "torch.distributed.checkpoint.metadata";

static void begin_instance(Emitter *out, const char *module, const char *name)
{
    emit_global(out, module, name);
    emit_opcode(out, OP_EMPTY_TUPLE);
    emit_opcode(out, OP_NEWOBJ);
}

static void begin_dict(Emitter *out)
{
    emit_opcode(out, OP_EMPTY_DICT);
    emit_opcode(out, OP_MARK);
}

/* Attributes follow as names and values. Those left out have their class's defaults. */
static void begin_record(Emitter *out, const char *module, const char *name)
{
    begin_instance(out, module, name);
    begin_dict(out);
}

static void end_record(Emitter *out)
{
    emit_opcode(out, OP_SETITEMS);
    emit_opcode(out, OP_BUILD);
}

static void call_on_last(Emitter *out)
{
    emit_opcode(out, OP_TUPLE1);
    emit_opcode(out, OP_REDUCE);
}

static void put_size(Emitter *out, const char *key, const int64_t *sizes, int64_t axes)
{
    emit_string(out, key);
    emit_global(out, "torch", "Size");
    emit_sizes(out, sizes, axes);
    call_on_last(out);
}

static void put_number(Emitter *out, const char *key, uint64_t number)
{
    emit_string(out, key);
    emit_integer(out, (int64_t)number);
}

/* Its state is (dtype, layout, requires_grad, memory format, pin_memory). */
static void put_properties(Emitter *out, const DType *dtype)
{
    emit_string(out, "properties");
    begin_instance(out, METADATA, "TensorProperties");
    emit_opcode(out, OP_MARK);
    emit_global(out, "torch", dtype->name);
    emit_global(out, "torch.serialization", "_get_layout");
    emit_string(out, "torch.strided");
    call_on_last(out);
    emit_opcode(out, OP_NEWFALSE);
    emit_global(out, METADATA, "_MEM_FORMAT_ENCODING");
    emit_integer(out, 0);
    call_on_last(out);
    emit_opcode(out, OP_NEWFALSE);
    emit_opcode(out, OP_TUPLE);
    emit_opcode(out, OP_BUILD);
}

static void describe_entry(Emitter *out, const DcpEntry *entry)
{
    emit_string(out, entry->name);
    if (!entry->dtype) {
        begin_instance(out, METADATA, "BytesStorageMetadata");
        return;
    }
    begin_record(out, METADATA, "TensorStorageMetadata");
    put_properties(out, entry->dtype);
    put_size(out, "size", entry->shape.size, entry->shape.axes);
    emit_string(out, "chunks");
    emit_opcode(out, OP_EMPTY_LIST);
    emit_opcode(out, OP_MARK);
    FOR_EACH(chunk, entry->chunks) {
        begin_record(out, METADATA, "ChunkStorageMetadata");
        put_size(out, "offsets", chunk->start, entry->shape.axes);
        put_size(out, "sizes", chunk->size, entry->shape.axes);
        end_record(out);
    }
    emit_opcode(out, OP_APPENDS);
    end_record(out);
}

static void locate_chunk(Emitter *out, const DcpEntry *entry, const DcpChunk *chunk)
{
    begin_record(out, METADATA, "MetadataIndex");
    emit_string(out, "fqn");
    emit_string(out, entry->name);
    if (entry->dtype)
        put_size(out, "offset", chunk->start, entry->shape.axes);
    end_record(out);

    begin_record(out, "torch.distributed.checkpoint.filesystem", "_StorageInfo");
    emit_string(out, "relative_path");
    emit_string(out, chunk->file);
    put_number(out, "offset", chunk->offset);
    put_number(out, "length", chunk->length);
    end_record(out);
}

const Recipe *dcp_write_metadata(Arena *arena, const DcpEntries *entries)
{
    Emitter out = {.arena = arena_child(arena)};
    emit_counted(&out, OP_PROTO, OLDEST_PROTOCOL, 1);
    begin_record(&out, METADATA, "Metadata");
    emit_string(&out, "state_dict_metadata");
    begin_dict(&out);
    FOR_EACH(entry, *entries)
        describe_entry(&out, entry);
    emit_opcode(&out, OP_SETITEMS);

    emit_string(&out, "storage_data");
    begin_dict(&out);
    FOR_EACH(entry, *entries)
        FOR_EACH(chunk, entry->chunks)
            locate_chunk(&out, entry, chunk);
    emit_opcode(&out, OP_SETITEMS);
    end_record(&out);
    emit_opcode(&out, OP_STOP);
    const Recipe *bytes = recipe_literal(arena, out.pickle.bytes.items, out.pickle.bytes.count);
    arena_clear(out.arena);
    return bytes;
}
