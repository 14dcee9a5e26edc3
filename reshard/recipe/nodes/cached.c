/* A recipe whose bytes the cache may keep.
 *
 * Its extents pass through the ring, filled from its entry or else computed. Once readers have taken as many
 * bytes as it has, it is queued for the store, which finds its key and writes the entry. So a reader never
 * hashes, and a glance at a tensor does not set off work on all of it. The store computes again what has left
 * the ring by then, except for a costly recipe, whose readers leave their extents in a stash.
 */
#include <string.h>

#include "reshard/cache/stash.h"
#include "reshard/recipe/key.h"
#include "reshard/recipe/once.h"
#include "reshard/recipe/runtime.h"

enum {
    SMALL_READ = EXTENT / 4, /* too little to compute a whole extent for */
    BAND_EXTENTS = BAND / EXTENT,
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
    uint64_t first_extent; /* its number in the ring */
    atomic_uint_fast64_t missed_bytes;
    Stash *stash; /* NULL unless it is costly */
} Cached;

static bool cached_narrow(Range *range)
{
    range->of = ((const Cached *)range->of)->content;
    return true;
}

static CacheEntry entry_of(const Reading *reading, const Cached *cached)
{
    return (CacheEntry){reading->runtime->cache, cached->key, cached->node.size};
}

static bool wants_bands(const Reading *reading, const Cached *cached)
{
    return (cached->node.flags & WANTS_BANDS) ||
           ((cached->node.flags & IS_COMPUTED) && reading_step(reading) > STEP);
}

/* How many extents from this one on are best computed together. */
static size_t band_length(const Reading *reading, const Cached *cached, uint64_t index)
{
    if (!wants_bands(reading, cached))
        return 1;
    return MIN(BAND_EXTENTS - index % BAND_EXTENTS, howmany(cached->node.size, EXTENT) - index);
}

static bool has_entry(const Reading *reading, const Cached *cached, const Key *key)
{
    return cache_entry_exists(&(CacheEntry){reading->runtime->cache, *key, cached->node.size});
}

static bool find_entry(Reading *reading, Cached *cached)
{
    Range content = range_all(cached->content);
    Key *key = &cached->key;
    cached->has_key = (key_by_content(reading, content, false, key) && has_entry(reading, cached, key)) ||
                      (key_by_former_notes(reading, content, key) && has_entry(reading, cached, key));
    return cached->has_key;
}

/* Whether this reading goes through the cache for this recipe; looks for its entry the first time. */
static bool cached_enter(Reading *reading, Cached *cached)
{
    bool wanted = (cached->node.flags & IS_COMPUTED) || reading->runtime->keeps_copies;
    if (!wanted || !reading->uses_cache || !reading->runtime->cache)
        return false;
    if (once_claim(&cached->looked_up)) {
        cached->stored = find_entry(reading, cached);
        once_finish(&cached->looked_up, true);
    }
    return true;
}

/* Reads content past any cached recipes inside it, which would store the same bytes again. */
static bool compute(Reading *reading, Range range, Output *out)
{
    bool uses_cache = reading->uses_cache;
    reading->uses_cache = false;
    bool ok = range_read(reading, range, out);
    reading->uses_cache = uses_cache;
    return ok;
}

static bool compute_extents(Reading *reading, const Cached *cached, uint64_t first, size_t count,
                            void *memory)
{
    Range range = {cached->content, first * EXTENT, MIN(count * EXTENT, cached->node.size - first * EXTENT)};
    Output out = output_into(memory);
    return reading_goes_on(reading) && compute(reading, range, &out) && reading_check(reading);
}

static bool compute_for_reader(Reading *reading, const Cached *cached, uint64_t first, size_t count,
                               char *memory)
{
    if (!compute_extents(reading, cached, first, count, memory))
        return false;
    for (size_t i = 0; cached->stash && !cached->stored && i < count; i++)
        stash_put(cached->stash, reading->runtime->cache, first + i, memory + i * EXTENT);
    return true;
}

static bool unstash(const Cached *cached, uint64_t index, void *memory)
{
    return cached->stash && stash_get(cached->stash, index, memory);
}

static Extent *place_extent(const Reading *reading, const Cached *cached, uint64_t index)
{
    return ring_place(reading->runtime->ring, cached->first_extent + index,
                      extent_size(cached->node.size, index));
}

static Extent *try_claim_extent(const Reading *reading, const Cached *cached, uint64_t index)
{
    Extent *extent = place_extent(reading, cached, index);
    if (extent && once_try_claim(&extent->state))
        return extent;
    extent_release(extent);
    return NULL;
}

/* Computes an extent that the caller has claimed, and with it those of its band that are free. */
static bool compute_claimed(Reading *reading, const Cached *cached, uint64_t index, Extent *claimed)
{
    Extent *extents[BAND_EXTENTS] = {claimed};
    size_t count = 1;
    for (; count < band_length(reading, cached, index); count++) {
        extents[count] = try_claim_extent(reading, cached, index + count);
        if (!extents[count])
            break;
    }
    if (count == 1)
        return compute_for_reader(reading, cached, index, 1, claimed->bytes);

    SCRATCH_SCOPE;
    char *band = scratch_take(count * EXTENT, reading->error);
    bool ok = band && compute_for_reader(reading, cached, index, count, band);
    for (size_t i = 0; ok && i < count; i++)
        memcpy(extents[i]->bytes, band + i * EXTENT, extent_size(cached->node.size, index + i));
    for (size_t i = 1; i < count; i++) {
        once_finish(&extents[i]->state, ok);
        extent_release(extents[i]);
    }
    return ok;
}

static bool load_extent(Reading *reading, Cached *cached, uint64_t index, void *memory)
{
    if (!cached->stored)
        return unstash(cached, index, memory);
    CacheEntry entry = entry_of(reading, cached);
    if (cache_entry_read(&entry, index, memory))
        return true;
    cached->missed_bytes = cached->node.size; /* so that the next miss stores it again */
    cached->stored = false;
    return false;
}

/* Returns the extent, held and filled; NULL if that cannot be done or, unless the caller `waits`, is being
 * done. */
static Extent *obtain_extent(Reading *reading, Cached *cached, uint64_t index, bool waits)
{
    Extent *extent = place_extent(reading, cached, index);
    if (extent && (waits ? once_claim(&extent->state) : once_try_claim(&extent->state)))
        once_finish(&extent->state, load_extent(reading, cached, index, extent->bytes) ||
                                        compute_claimed(reading, cached, index, extent));
    if (extent && extent->state == ONCE_DONE)
        return extent;
    extent_release(extent);
    return NULL;
}

/* ---- Storing ---- */

/* The store has its own band: a reader must never wait for an extent that an idle-priority thread holds. */
typedef struct {
    Reading *reading;
    const Cached *cached;
    char *band;
    uint64_t band_end; /* it holds the extents before this one, each at its place in a whole band */
} Storing;

static bool compute_for_store(Storing *storing, uint64_t index, void *out)
{
    const Cached *cached = storing->cached;
    if (!wants_bands(storing->reading, cached))
        return compute_extents(storing->reading, cached, index, 1, out);
    char *place = storing->band + index % BAND_EXTENTS * EXTENT;
    if (index >= storing->band_end) {
        storing->band_end = index + band_length(storing->reading, cached, index);
        if (!compute_extents(storing->reading, cached, index, storing->band_end - index, place))
            return false;
    }
    memcpy(out, place, extent_size(cached->node.size, index));
    return true;
}

static bool fill_for_store(void *context, uint64_t index, void *out)
{
    Storing *storing = context;
    const Cached *cached = storing->cached;
    Extent *extent = ring_find(storing->reading->runtime->ring, cached->first_extent + index);
    bool found = extent && extent->state == ONCE_DONE;
    if (found)
        memcpy(out, extent->bytes, extent_size(cached->node.size, index));
    extent_release(extent);
    return found || unstash(cached, index, out) || compute_for_store(storing, index, out);
}

static bool write_entry(Reading *reading, const Cached *cached, const CacheEntry *entry)
{
    SCRATCH_SCOPE;
    Storing storing = {reading, cached, scratch_take(BAND, reading->error), 0};
    return storing.band && cache_entry_write(entry, fill_for_store, &storing);
}

/* A key never changes once it is set, since readers may be using it. */
static bool adopt_key(Cached *cached, const Key *key)
{
    if (!cached->has_key)
        cached->key = *key;
    cached->has_key = true;
    return memcmp(&cached->key, key, sizeof *key) == 0;
}

/* Noted digests may find an entry, but never name a new one: if storage has damaged the source since, the
 * result would be served for every sound copy. */
static bool find_or_write_entry(Reading *reading, Cached *cached)
{
    Range content = range_all(cached->content);
    Key key;
    if (key_by_content(reading, content, false, &key) && has_entry(reading, cached, &key))
        return adopt_key(cached, &key);
    if (!key_by_content(reading, content, true, &key))
        return false;
    CacheEntry entry = {reading->runtime->cache, key, cached->node.size};
    return (cache_entry_exists(&entry) || write_entry(reading, cached, &entry)) && adopt_key(cached, &key);
}

static void store(Reading *reading, Range range)
{
    Cached *cached = (Cached *)range.of;
    cached->stored = find_or_write_entry(reading, cached);
    /* An interrupted job is run again, and must stay the only one. */
    if (!cached->stored && !reading_goes_on(reading))
        return;
    if (cached->stash)
        stash_empty(cached->stash);
    cached->missed_bytes = 0;
    cached->end_was_read = false;
    cached->queued = false;
}

/* The count alone would reach the size early when many readers are at work, and set the store to compute too.
 */
static void count_miss(Reading *reading, Cached *cached, Range range)
{
    stats.cache_misses++;
    if (range.offset + range.size == cached->node.size)
        cached->end_was_read = true;
    cached->missed_bytes += range.size;
    bool read_whole = cached->missed_bytes >= cached->node.size && cached->end_was_read;
    if (read_whole && !atomic_exchange(&cached->queued, true) &&
        !runtime_store_later(reading, store, range_all(&cached->node)))
        cached->queued = false;
}

/* ---- Reading ---- */

static Range take_within_extent(Range *range)
{
    return range_take(range, EXTENT - range->offset % EXTENT);
}

/* Strided data is not worth a place on disk, but is served sooner if a spare core has gathered it. */
static bool uses_ring(const Reading *reading, const Cached *cached)
{
    return reading->uses_cache && reading->runtime->ring &&
           (cached->stored || (cached->node.flags & (IS_COMPUTED | IS_STRIDED)));
}

static bool deserves_extent(const Reading *reading, const Cached *cached, Range part)
{
    if (cached->stored)
        return true;
    return ((cached->node.flags & IS_COMPUTED) || reading->works_ahead) &&
           (part.size >= SMALL_READ || extent_size(cached->node.size, part.offset / EXTENT) <= SMALL_READ);
}

/* Fills the range's extents that no other thread is at. */
static void fill_free_extents(Reading *reading, Cached *cached, Range range)
{
    while (range.size) {
        Range part = take_within_extent(&range);
        if (deserves_extent(reading, cached, part))
            extent_release(obtain_extent(reading, cached, part.offset / EXTENT, false));
    }
}

/* If its extent fails, the part is still tried alone: the fault may lie beside it. */
static bool read_within_extent(Reading *reading, Cached *cached, Range part, Output *out)
{
    uint64_t index = part.offset / EXTENT;
    Extent *extent = NULL;
    if (deserves_extent(reading, cached, part))
        extent = obtain_extent(reading, cached, index, true);
    else
        extent = ring_find(reading->runtime->ring, cached->first_extent + index);
    if (extent && extent->state == ONCE_DONE) {
        reading_output_extent(reading, out, extent, part.offset % EXTENT, part.size);
        return true;
    }
    extent_release(extent);
    return compute(reading, part, out);
}

static bool cached_read(Reading *reading, Range range, Output *out)
{
    Cached *cached = (Cached *)range.of;
    cached_narrow(&range);
    bool entered = cached_enter(reading, cached);
    if (!entered && !uses_ring(reading, cached))
        return range_read(reading, range, out);
    bool was_stored = cached->stored;
    /* Threads that want the same extents then share the work, rather than wait for each other in step. */
    fill_free_extents(reading, cached, (Range){range.of, range.offset, MIN(range.size, MAX_HELD * EXTENT)});
    for (Range rest = range; rest.size;)
        if (!read_within_extent(reading, cached, take_within_extent(&rest), out))
            return false;
    if (was_stored && cached->stored)
        stats.cache_hits++;
    else if (entered)
        count_miss(reading, cached, range);
    return true;
}

static void cached_prefetch(Reading *reading, Range range)
{
    Cached *cached = (Cached *)range.of;
    cached_narrow(&range);
    bool entered = cached_enter(reading, cached);
    if (reading->works_ahead && uses_ring(reading, cached)) {
        fill_free_extents(reading, cached, range);
    } else if (entered && cached->stored) {
        CacheEntry entry = entry_of(reading, cached);
        cache_entry_prefetch(&entry, range.offset, range.size);
    } else {
        range_prefetch(reading, range);
    }
}

static bool cached_inputs(Range range, Visit *visit, void *context)
{
    cached_narrow(&range);
    return visit(context, range, 1);
}

static const Kind cached_kind = {
    .name = "cached",
    .verbatim = true,
    .read = cached_read,
    .inputs = cached_inputs,
    .narrow = cached_narrow,
    .prefetch = cached_prefetch,
};

const Recipe *recipe_cached(Arena *arena, const Recipe *recipe)
{
    if (recipe->kind == &cached_kind || !(recipe->flags & (HAS_SOURCE | IS_COMPUTED)))
        return recipe;
    Cached *cached = NEW_NODE(arena, Cached, &cached_kind, recipe->size);
    cached->content = node_adopt(&cached->node, recipe);
    cached->first_extent = extent_numbers(howmany(recipe->size, EXTENT));
    cached->stash = recipe->flags & IS_COSTLY ? stash_new(arena, recipe->size) : NULL;
    return &cached->node;
}
