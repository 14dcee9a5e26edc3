/* A unit that the cache may keep.
 *
 * Its chunks pass through the ring, filled from its entry or else computed. Once readers have taken as many
 * bytes as it has, it is queued for the store, which finds its key and writes the entry. So a reader never
 * hashes, and a glance at a tensor does not set off work on all of it. The store computes again what has left
 * the ring by then, except for a costly unit, whose readers leave their chunks in a stash.
 */
#include <string.h>

#include "reshard/cache/stash.h"
#include "reshard/recipe/key.h"
#include "reshard/recipe/once.h"
#include "reshard/recipe/runtime.h"

enum {
    SMALL_READ = CHUNK / 4, /* too little to compute a whole chunk for */
    BAND_CHUNKS = BAND / CHUNK,
};

typedef struct {
    Recipe node;
    const Recipe *content;
    Once looked_up;
    atomic_bool stored;
    atomic_bool queued;
    atomic_bool end_was_read;
    bool has_key; /* set before `stored` first is */
    Key key;
    uint64_t first_chunk; /* its number in the ring */
    atomic_uint_fast64_t missed_bytes;
    Stash *stash; /* NULL unless it is costly */
} Unit;

static bool unit_narrow(Range *range)
{
    range->of = ((const Unit *)range->of)->content;
    return true;
}

static CacheEntry entry_of(const Reading *reading, const Unit *unit)
{
    return (CacheEntry){reading->runtime->cache, unit->key, unit->node.size};
}

static bool wants_bands(const Reading *reading, const Unit *unit)
{
    return (unit->node.traits & WANTS_BANDS) ||
           ((unit->node.traits & IS_COMPUTED) && reading_step(reading) > STEP);
}

/* How many chunks from this one on are best computed together. */
static size_t band_length(const Reading *reading, const Unit *unit, uint64_t index)
{
    if (!wants_bands(reading, unit))
        return 1;
    return MIN(BAND_CHUNKS - index % BAND_CHUNKS, howmany(unit->node.size, CHUNK) - index);
}

static bool has_entry(const Reading *reading, const Unit *unit, const Key *key)
{
    return cache_entry_exists(&(CacheEntry){reading->runtime->cache, *key, unit->node.size});
}

static bool find_entry(Reading *reading, Unit *unit)
{
    Range content = range_all(unit->content);
    Key *key = &unit->key;
    unit->has_key = (key_by_content(reading, content, false, key) && has_entry(reading, unit, key)) ||
                    (key_by_former_notes(reading, content, key) && has_entry(reading, unit, key));
    return unit->has_key;
}

/* Whether this reading goes through the cache for this unit; looks for its entry the first time. */
static bool unit_enter(Reading *reading, Unit *unit)
{
    bool wanted = (unit->node.traits & IS_COMPUTED) || reading->runtime->keeps_copies;
    if (!wanted || !reading->uses_cache || !reading->runtime->cache)
        return false;
    if (once_claim(&unit->looked_up)) {
        unit->stored = find_entry(reading, unit);
        once_finish(&unit->looked_up, true);
    }
    return true;
}

/* Reads content past any units inside it, which would store the same bytes again. */
static bool compute(Reading *reading, Range range, Output *out)
{
    bool uses_cache = reading->uses_cache;
    reading->uses_cache = false;
    bool ok = range_read(reading, range, out);
    reading->uses_cache = uses_cache;
    return ok;
}

static bool compute_chunks(Reading *reading, const Unit *unit, uint64_t first, size_t count, void *memory)
{
    Range range = {unit->content, first * CHUNK, MIN(count * CHUNK, unit->node.size - first * CHUNK)};
    Output out = output_into(memory);
    return reading_goes_on(reading) && compute(reading, range, &out) && reading_check(reading);
}

static bool compute_for_reader(Reading *reading, const Unit *unit, uint64_t first, size_t count, char *memory)
{
    if (!compute_chunks(reading, unit, first, count, memory))
        return false;
    for (size_t i = 0; unit->stash && !unit->stored && i < count; i++)
        stash_put(unit->stash, reading->runtime->cache, first + i, memory + i * CHUNK);
    return true;
}

static bool unstash(const Unit *unit, uint64_t index, void *memory)
{
    return unit->stash && stash_get(unit->stash, index, memory);
}

static Chunk *place_chunk(const Reading *reading, const Unit *unit, uint64_t index)
{
    return ring_place(reading->runtime->ring, unit->first_chunk + index, chunk_size(unit->node.size, index));
}

static Chunk *try_claim_chunk(const Reading *reading, const Unit *unit, uint64_t index)
{
    Chunk *chunk = place_chunk(reading, unit, index);
    if (chunk && once_try_claim(&chunk->state))
        return chunk;
    chunk_release(chunk);
    return NULL;
}

/* Computes a chunk that the caller has claimed, and with it those of its band that are free. */
static bool compute_claimed(Reading *reading, const Unit *unit, uint64_t index, Chunk *claimed)
{
    Chunk *chunks[BAND_CHUNKS] = {claimed};
    size_t count = 1;
    for (; count < band_length(reading, unit, index); count++) {
        chunks[count] = try_claim_chunk(reading, unit, index + count);
        if (!chunks[count])
            break;
    }
    if (count == 1)
        return compute_for_reader(reading, unit, index, 1, claimed->bytes);

    SCRATCH_SCOPE;
    char *band = scratch_take(count * CHUNK, reading->error);
    bool ok = band && compute_for_reader(reading, unit, index, count, band);
    for (size_t i = 0; ok && i < count; i++)
        memcpy(chunks[i]->bytes, band + i * CHUNK, chunk_size(unit->node.size, index + i));
    for (size_t i = 1; i < count; i++) {
        once_finish(&chunks[i]->state, ok);
        chunk_release(chunks[i]);
    }
    return ok;
}

static bool load_chunk(Reading *reading, Unit *unit, uint64_t index, void *memory)
{
    if (!unit->stored)
        return unstash(unit, index, memory);
    CacheEntry entry = entry_of(reading, unit);
    if (cache_entry_read(&entry, index, memory))
        return true;
    unit->missed_bytes = unit->node.size; /* so that the next miss stores it again */
    unit->stored = false;
    return false;
}

/* Returns the chunk, held and filled; NULL if that cannot be done or, unless the caller `waits`, is being
 * done. */
static Chunk *obtain_chunk(Reading *reading, Unit *unit, uint64_t index, bool waits)
{
    Chunk *chunk = place_chunk(reading, unit, index);
    if (chunk && (waits ? once_claim(&chunk->state) : once_try_claim(&chunk->state)))
        once_finish(&chunk->state, load_chunk(reading, unit, index, chunk->bytes) ||
                                       compute_claimed(reading, unit, index, chunk));
    if (chunk && chunk->state == ONCE_DONE)
        return chunk;
    chunk_release(chunk);
    return NULL;
}

/* ---- Storing ---- */

/* The store has a band of its own: a reader must never wait for a chunk that so humble a thread has claimed.
 */
typedef struct {
    Reading *reading;
    const Unit *unit;
    char *band;
    uint64_t band_end; /* it holds the chunks before this one, each at its place in a whole band */
} Storing;

static bool compute_for_store(Storing *storing, uint64_t index, void *out)
{
    const Unit *unit = storing->unit;
    if (!wants_bands(storing->reading, unit))
        return compute_chunks(storing->reading, unit, index, 1, out);
    char *place = storing->band + index % BAND_CHUNKS * CHUNK;
    if (index >= storing->band_end) {
        storing->band_end = index + band_length(storing->reading, unit, index);
        if (!compute_chunks(storing->reading, unit, index, storing->band_end - index, place))
            return false;
    }
    memcpy(out, place, chunk_size(unit->node.size, index));
    return true;
}

static bool fill_for_store(void *context, uint64_t index, void *out)
{
    Storing *storing = context;
    const Unit *unit = storing->unit;
    Chunk *chunk = ring_find(storing->reading->runtime->ring, unit->first_chunk + index);
    bool found = chunk && chunk->state == ONCE_DONE;
    if (found)
        memcpy(out, chunk->bytes, chunk_size(unit->node.size, index));
    chunk_release(chunk);
    return found || unstash(unit, index, out) || compute_for_store(storing, index, out);
}

static bool write_entry(Reading *reading, const Unit *unit, const CacheEntry *entry)
{
    SCRATCH_SCOPE;
    Storing storing = {reading, unit, scratch_take(BAND, reading->error), 0};
    return storing.band && cache_entry_write(entry, fill_for_store, &storing);
}

/* A key never changes once it is set, since readers may be using it. */
static bool adopt_key(Unit *unit, const Key *key)
{
    if (!unit->has_key)
        unit->key = *key;
    unit->has_key = true;
    return memcmp(&unit->key, key, sizeof *key) == 0;
}

/* Noted digests may find an entry, but never name a new one: if storage has damaged the source since, the
 * result would be served for every sound copy. */
static bool find_or_write_entry(Reading *reading, Unit *unit)
{
    Range content = range_all(unit->content);
    Key key;
    if (key_by_content(reading, content, false, &key) && has_entry(reading, unit, &key))
        return adopt_key(unit, &key);
    if (!key_by_content(reading, content, true, &key))
        return false;
    CacheEntry entry = {reading->runtime->cache, key, unit->node.size};
    return (cache_entry_exists(&entry) || write_entry(reading, unit, &entry)) && adopt_key(unit, &key);
}

static void store(Reading *reading, Range range)
{
    Unit *unit = (Unit *)range.of;
    unit->stored = find_or_write_entry(reading, unit);
    /* An interrupted job is run again, and must stay the only one. */
    if (!unit->stored && !reading_goes_on(reading))
        return;
    if (unit->stash)
        stash_empty(unit->stash);
    unit->missed_bytes = 0;
    unit->end_was_read = false;
    unit->queued = false;
}

/* The count alone would reach the size early when many readers are at work, and set the store to compute too.
 */
static void count_miss(Reading *reading, Unit *unit, Range range)
{
    stats.cache_misses++;
    if (range.offset + range.size == unit->node.size)
        unit->end_was_read = true;
    unit->missed_bytes += range.size;
    bool read_whole = unit->missed_bytes >= unit->node.size && unit->end_was_read;
    if (read_whole && !atomic_exchange(&unit->queued, true) &&
        !runtime_store_later(reading, store, range_all(&unit->node)))
        unit->queued = false;
}

/* ---- Reading ---- */

static Range take_within_chunk(Range *range)
{
    return range_take(range, CHUNK - range->offset % CHUNK);
}

/* Strided data is not worth a place on disk, but is served sooner if a spare core has gathered it. */
static bool uses_ring(const Reading *reading, const Unit *unit)
{
    return reading->uses_cache && reading->runtime->ring &&
           (unit->stored || (unit->node.traits & (IS_COMPUTED | IS_STRIDED)));
}

static bool deserves_chunk(const Reading *reading, const Unit *unit, Range part)
{
    if (unit->stored)
        return true;
    return ((unit->node.traits & IS_COMPUTED) || reading->works_ahead) &&
           (part.size >= SMALL_READ || chunk_size(unit->node.size, part.offset / CHUNK) <= SMALL_READ);
}

/* Fills the range's chunks that no other thread is at. */
static void fill_free_chunks(Reading *reading, Unit *unit, Range range)
{
    while (range.size) {
        Range part = take_within_chunk(&range);
        if (deserves_chunk(reading, unit, part))
            chunk_release(obtain_chunk(reading, unit, part.offset / CHUNK, false));
    }
}

/* If its chunk fails, the part is still tried alone: the fault may lie beside it. */
static bool read_within_chunk(Reading *reading, Unit *unit, Range part, Output *out)
{
    uint64_t index = part.offset / CHUNK;
    Chunk *chunk = NULL;
    if (deserves_chunk(reading, unit, part))
        chunk = obtain_chunk(reading, unit, index, true);
    else
        chunk = ring_find(reading->runtime->ring, unit->first_chunk + index);
    if (chunk && chunk->state == ONCE_DONE) {
        reading_output_chunk(reading, out, chunk, part.offset % CHUNK, part.size);
        return true;
    }
    chunk_release(chunk);
    return compute(reading, part, out);
}

static bool unit_read(Reading *reading, Range range, Output *out)
{
    Unit *unit = (Unit *)range.of;
    unit_narrow(&range);
    bool entered = unit_enter(reading, unit);
    if (!entered && !uses_ring(reading, unit))
        return range_read(reading, range, out);
    bool was_stored = unit->stored;
    /* Threads that want the same chunks then share the work, rather than wait for each other in step. */
    fill_free_chunks(reading, unit, (Range){range.of, range.offset, MIN(range.size, MAX_HELD * CHUNK)});
    for (Range rest = range; rest.size;)
        if (!read_within_chunk(reading, unit, take_within_chunk(&rest), out))
            return false;
    if (was_stored && unit->stored)
        stats.cache_hits++;
    else if (entered)
        count_miss(reading, unit, range);
    return true;
}

static void unit_prefetch(Reading *reading, Range range)
{
    Unit *unit = (Unit *)range.of;
    unit_narrow(&range);
    bool entered = unit_enter(reading, unit);
    if (reading->works_ahead && uses_ring(reading, unit)) {
        fill_free_chunks(reading, unit, range);
    } else if (entered && unit->stored) {
        CacheEntry entry = entry_of(reading, unit);
        cache_entry_prefetch(&entry, range.offset, range.size);
    } else {
        range_prefetch(reading, range);
    }
}

static bool unit_inputs(Range range, Visit *visit, void *context)
{
    unit_narrow(&range);
    return visit(context, range, 1);
}

static const Kind unit_kind = {
    .name = "cached",
    .verbatim = true,
    .read = unit_read,
    .inputs = unit_inputs,
    .narrow = unit_narrow,
    .prefetch = unit_prefetch,
};

const Recipe *recipe_cached(Arena *arena, const Recipe *recipe)
{
    if (recipe->kind == &unit_kind || !(recipe->traits & (HAS_SOURCE | IS_COMPUTED)))
        return recipe;
    Unit *unit = NEW_NODE(arena, Unit, &unit_kind, recipe->size);
    unit->content = node_adopt(&unit->node, recipe);
    unit->first_chunk = chunk_numbers(howmany(recipe->size, CHUNK));
    unit->stash = recipe->traits & IS_COSTLY ? stash_new(arena, recipe->size) : NULL;
    return &unit->node;
}
