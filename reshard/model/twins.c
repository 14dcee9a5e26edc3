#include "reshard/model/twins.h"

typedef struct {
    const char *file;
    const void *set;
    uint64_t digest; /* of the CRCs of its pieces */
    bool has_crcs;
} ShardDigest;

/* Biases and norms start out equal everywhere, so only matrices count. */
static bool is_matrix_piece(const Param *param)
{
    return param->value.whole && param->stored && param->cut->axis != NOT_CUT &&
           param->value.whole->shape.axes > 1;
}

static void add_piece(ShardDigest *shard, const Tensor *piece)
{
    uint32_t crc = 0;
    shard->has_crcs &= piece && shape_elements(piece->shape) && recipe_known_crc(piece->storage->data, &crc);
    if (!shard->has_crcs)
        return;
    const uint64_t state[] = {shard->digest, crc, (uint64_t)piece->offset, recipe_size(piece->storage->data)};
    shard->digest = hash_bytes(state, sizeof state);
}

void model_doubt_twins(Arena *arena, const Model *model, bool across_sets, Doubts *doubts)
{
    Arena *scratch = arena_child(arena);
    VECTOR(ShardDigest *) shards = {0};
    Map by_file = {0};
    FOR_EACH(entry, model->params) {
        const Param *param = *entry;
        for (int rank = 0; is_matrix_piece(param) && rank < param->ranks; rank++) {
            ShardDigest *shard = map_get(&by_file, param->files[rank]);
            if (!shard) {
                shard = NEW(scratch, ShardDigest);
                *shard =
                    (ShardDigest){param->files[rank], across_sets ? NULL : param->files, .has_crcs = true};
                map_set(scratch, &by_file, shard->file, shard);
                PUSH(scratch, shards, shard);
            }
            add_piece(shard, object_as_tensor(param->stored[rank]));
        }
    }

    Map by_digest = {0};
    FOR_EACH(entry, shards) {
        const uint64_t key[] = {(*entry)->digest, (uintptr_t)(*entry)->set};
        ShardDigest **first = (ShardDigest **)map_place(scratch, &by_digest, key, sizeof key);
        if (*first && (*entry)->has_crcs) {
            doubts_add(
                arena, doubts,
                "%s has the same weights as %s, so one is likely a copy of the other; restore the right "
                "file, or if they are meant to be equal, say {\"facts\": {\"equal_shards\": true}} in "
                "rules=FILE",
                (*entry)->file, (*first)->file);
            break;
        }
        if ((*entry)->has_crcs)
            *first = *entry;
    }
    arena_clear(scratch);
}
