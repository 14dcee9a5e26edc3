#include "reshard/model/twins.h"

typedef struct {
    const char *file;
    const void *set;
    uint64_t digest; /* of the CRCs of its pieces */
    bool has_crcs;
} Fingerprint;

/* Biases and norms start out equal everywhere, so only matrices count. */
static bool is_matrix_piece(const Param *param)
{
    return param->value.whole && param->stored && param->cut->axis != NOT_CUT &&
           param->value.whole->shape.axes > 1;
}

static void add_piece(Fingerprint *print, const Tensor *piece)
{
    uint32_t crc = 0;
    print->has_crcs &= piece && shape_elements(piece->shape) && recipe_known_crc(piece->storage->data, &crc);
    if (!print->has_crcs)
        return;
    const uint64_t state[] = {print->digest, crc, (uint64_t)piece->offset, recipe_size(piece->storage->data)};
    print->digest = hash_bytes(state, sizeof state);
}

void model_doubt_twins(Arena *arena, const Model *model, bool across_sets, Doubts *doubts)
{
    Arena *scratch = arena_child(arena);
    VECTOR(Fingerprint *) prints = {0};
    Map by_file = {0};
    FOR_EACH(entry, model->params) {
        const Param *param = *entry;
        for (int rank = 0; is_matrix_piece(param) && rank < param->ranks; rank++) {
            Fingerprint *print = map_get(&by_file, param->files[rank]);
            if (!print) {
                print = NEW(scratch, Fingerprint);
                *print =
                    (Fingerprint){param->files[rank], across_sets ? NULL : param->files, .has_crcs = true};
                map_set(scratch, &by_file, print->file, print);
                PUSH(scratch, prints, print);
            }
            add_piece(print, object_as_tensor(param->stored[rank]));
        }
    }

    Map by_digest = {0};
    FOR_EACH(entry, prints) {
        const uint64_t key[] = {(*entry)->digest, (uintptr_t)(*entry)->set};
        Fingerprint **first = (Fingerprint **)map_place(scratch, &by_digest, key, sizeof key);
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
