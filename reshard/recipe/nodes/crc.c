/* The CRCs of a view's records, and the zip directory that needs them all. */
#include <endian.h>
#include <string.h>

#include "reshard/cache/store.h"
#include "reshard/recipe/key.h"
#include "reshard/recipe/nodes/crc.h"
#include "reshard/recipe/once.h"
#include "reshard/recipe/runtime.h"

typedef struct {
    Recipe node;
    const Recipe *data;
    Once state;
    uint32_t value;
} Crc;

/* A CRC is noted by the identity of its sources: hashing their content would cost more than the CRC itself.
 */
static bool note_key(const Reading *reading, const Recipe *data, Key *key)
{
    return reading->runtime->cache && key_by_identity(range_all(data), "crc32", key);
}

bool crc_recall(const Reading *reading, const Recipe *data, uint32_t *crc)
{
    Key key;
    return note_key(reading, data, &key) && note_read(reading->runtime->cache, &key, crc, sizeof *crc);
}

/* The range is a Crc or a Record. */
static void write_note(Reading *reading, Range range)
{
    const Record *record = node_record(range.of);
    const Crc *crc = (const Crc *)range.of;
    Key key;
    if (note_key(reading, record ? range.of : crc->data, &key))
        note_write(reading->runtime->cache, &key, record ? &record->crc : &crc->value, sizeof(uint32_t));
}

static void note_later(const Reading *reading, const Recipe *node)
{
    if (!reading->uses_cache || !reading->runtime->cache)
        return;
    stats.cache_misses++;
    runtime_store_later(reading, write_note, range_all(node));
}

void crc_note_record(const Reading *reading, const Record *record)
{
    note_later(reading, &record->node);
}

/* Finishes a claimed CRC if that needs no pass. */
static bool recall(Reading *reading, Crc *crc)
{
    if (!recipe_known_crc(crc->data, &crc->value)) {
        if (!crc_recall(reading, crc->data, &crc->value))
            return false;
        stats.cache_hits++;
    }
    once_finish(&crc->state, true);
    return true;
}

/* Works out the first `claimed` of the CRCs, which the caller has claimed. */
static bool compute(Reading *reading, Crc *const *crcs, size_t claimed, size_t count)
{
    SCRATCH_SCOPE;
    const Recipe **data = (const Recipe **)scratch_take(count * sizeof(Recipe *), reading->error);
    uint32_t *values = data ? scratch_take(claimed * sizeof *values, reading->error) : NULL;
    for (size_t i = 0; values && i < count; i++)
        data[i] = crcs[i]->data;
    bool ok = values && pass_compute_crcs(reading, data, claimed, count, values);
    for (size_t i = 0; i < claimed; i++) {
        crcs[i]->value = ok ? values[i] : 0;
        once_finish(&crcs[i]->state, ok);
    }
    for (size_t i = 0; ok && i < claimed; i++)
        note_later(reading, &crcs[i]->node);
    return ok;
}

static bool crc_read(Reading *reading, Range range, Output *out)
{
    Crc *crc = (Crc *)range.of;
    if (once_claim(&crc->state) && !recall(reading, crc) && !compute(reading, &crc, 1, 1))
        return false;
    uint32_t stored = htole32(crc->value);
    memcpy(output_reserve(out, range.size), (char *)&stored + range.offset, range.size);
    return true;
}

static bool crc_inputs(Range range, Visit *visit, void *context)
{
    return visit(context, range_all(((const Crc *)range.of)->data), 1);
}

static const Kind crc_kind = {
    .name = "crc",
    .read = crc_read,
    .inputs = crc_inputs,
    .prefetch = prefetch_nothing,
};

const Recipe *recipe_crc(Arena *arena, const Recipe *data)
{
    Crc *crc = NEW_NODE(arena, Crc, &crc_kind, sizeof(uint32_t));
    crc->data = node_adopt(&crc->node, data);
    return &crc->node;
}

typedef struct {
    Recipe node;
    const Recipe *body;
    Once state;
    size_t count;
    Crc *crcs[];
} Directory;

/* Leaves out the CRCs that another reader is at; reading the body waits for those. */
static bool compute_all(Reading *reading, const Directory *directory)
{
    SCRATCH_SCOPE;
    Crc **crcs = (Crc **)scratch_take(directory->count * sizeof(Crc *), reading->error);
    if (!crcs)
        return false;
    size_t claimed = 0;
    for (size_t i = 0, others = directory->count; i < directory->count; i++) {
        Crc *crc = directory->crcs[i];
        crcs[once_try_claim(&crc->state) && !recall(reading, crc) ? claimed++ : --others] = crc;
    }
    return compute(reading, crcs, claimed, directory->count);
}

static bool directory_read(Reading *reading, Range range, Output *out)
{
    Directory *directory = (Directory *)range.of;
    if (once_claim(&directory->state)) {
        bool ok = compute_all(reading, directory);
        once_finish(&directory->state, ok);
        if (!ok)
            return false;
    }
    return read_inputs(reading, range, out);
}

static bool directory_inputs(Range range, Visit *visit, void *context)
{
    range.of = ((const Directory *)range.of)->body;
    return visit(context, range, 1);
}

static const Kind directory_kind = {
    .name = "directory",
    .verbatim = true,
    .read = directory_read,
    .inputs = directory_inputs,
};

const Recipe *recipe_directory(Arena *arena, const Recipe *body, const Recipe *const *crcs, size_t count)
{
    Directory *directory =
        node_new(arena, sizeof(Directory) + size_product(count, sizeof(Crc *)), &directory_kind, body->size);
    directory->body = node_adopt(&directory->node, body);
    for (size_t i = 0; i < count; i++)
        if (crcs[i]->kind == &crc_kind)
            directory->crcs[directory->count++] = (Crc *)crcs[i];
    return &directory->node;
}
