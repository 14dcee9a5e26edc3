#include "reshard/recipe/sums.h"

#include <pthread.h>
#include <stdlib.h>

#include "reshard/base/map.h"
#include "reshard/recipe/once.h"

enum { BLOCK = 128 << 10 };

struct Sum {
    Sums *sums;
    size_t holders; /* under the lock, like making and freeing `blocks` */
    Once *blocks;   /* NULL once the sum is whole and nobody holds it */
    atomic_size_t blocks_left;
    atomic_uint crc;
};

struct Sums {
    Arena *arena;
    pthread_mutex_t lock;
    Map by_place;
    VECTOR(Sum *) all;
};

/* A record may be parsed many times, and its file opened many times, so no address identifies it. */
typedef struct {
    uint64_t file, offset, size, crc;
} Place;

static Place place_of(const Record *record)
{
    Range stored = record_stored(record);
    const Source *source = node_source(stored.of);
    if (!source)
        return (Place){(uintptr_t)stored.of, stored.offset, record->node.size, record->crc};
    const struct stat *status = source_stat(source);
    const char *path = source_path(source);
    uint64_t version[] = {hash_bytes(path, strlen(path)), status->st_dev, status->st_ino,
                          (uint64_t)status->st_ctim.tv_sec, (uint64_t)status->st_ctim.tv_nsec};
    return (Place){hash_bytes(version, sizeof version), stored.offset, record->node.size, record->crc};
}

/* ---- The table ---- */

Sums *sums_new(void)
{
    Sums *sums = calloc(1, sizeof *sums);
    if (sums)
        *sums = (Sums){.arena = arena_new(), .lock = PTHREAD_MUTEX_INITIALIZER};
    if (sums && sums->arena)
        return sums;
    free(sums);
    return NULL;
}

void sums_free(Sums *sums)
{
    if (!sums)
        return;
    FOR_EACH(sum, sums->all)
        free((*sum)->blocks);
    arena_free(sums->arena);
    pthread_mutex_destroy(&sums->lock);
    free(sums);
}

bool sums_have(Sums *sums, const Recipe *record)
{
    if (!node_record(record))
        return false;
    Place place = place_of(node_record(record));
    pthread_mutex_lock(&sums->lock);
    const Sum *sum = map_find(&sums->by_place, &place, sizeof place);
    pthread_mutex_unlock(&sums->lock);
    return sum && !sum->blocks_left;
}

typedef struct {
    Sums *sums;
    Place place;
    Sum *sum;
} SumSearch;

static void hold_locked(void *argument)
{
    SumSearch *search = argument;
    Sums *sums = search->sums;
    Sum **sum = (Sum **)map_place(sums->arena, &sums->by_place, &search->place, sizeof(Place));
    if (!*sum) {
        Sum *fresh = NEW(sums->arena, Sum);
        PUSH(sums->arena, sums->all, fresh);
        fresh->sums = sums;
        fresh->blocks_left = howmany(search->place.size, BLOCK);
        fresh->blocks = calloc(fresh->blocks_left, sizeof(Once));
        if (!fresh->blocks)
            refuse_out_of_memory();
        *sum = fresh;
    }
    search->sum = *sum;
    search->sum->holders++;
}

static void release(void *argument)
{
    Sum *sum = argument;
    pthread_mutex_lock(&sum->sums->lock);
    if (--sum->holders == 0 && !sum->blocks_left) {
        free(sum->blocks);
        sum->blocks = NULL;
    }
    pthread_mutex_unlock(&sum->sums->lock);
}

Sum *sums_hold(Arena *arena, Sums *sums, const Record *record)
{
    SumSearch search = {sums, place_of(record), NULL};
    Error error;
    pthread_mutex_lock(&sums->lock);
    bool held = attempt(hold_locked, &search, &error);
    pthread_mutex_unlock(&sums->lock);
    if (!held)
        refuse_with(&error);
    arena_defer(arena, release, search.sum);
    return search.sum;
}

/* ---- One sum ---- */

static bool goes_on(const Sum *sum, Range range, uint64_t block)
{
    return sum->blocks_left && block * BLOCK < range.offset + range.size;
}

bool sum_lacks(const Sum *sum, Range range)
{
    for (uint64_t block = range.offset / BLOCK; goes_on(sum, range, block); block++)
        if (sum->blocks[block] == ONCE_OPEN)
            return true;
    return false;
}

static bool add_block(Reading *reading, Sum *sum, const Recipe *record, uint64_t block)
{
    Range rest = {record, block * BLOCK, record->size - block * BLOCK};
    uint32_t crc = 0;
    bool ok = range_add_to_crc(reading, range_take(&rest, BLOCK), &crc);
    if (ok) {
        sum->crc ^= crc_shift(crc, rest.size);
        sum->blocks_left--;
    }
    once_finish(&sum->blocks[block], ok);
    return ok;
}

bool sum_add(Reading *reading, Sum *sum, Range range, bool waits)
{
    for (uint64_t block = range.offset / BLOCK; goes_on(sum, range, block); block++)
        if ((waits ? once_claim : once_try_claim)(&sum->blocks[block]) &&
            !add_block(reading, sum, range.of, block))
            return false;
    Record *record = node_record(range.of);
    if (!sum->blocks_left && sum->crc == record->crc)
        record->verified = true;
    return true;
}

uint32_t sum_value(const Sum *sum)
{
    return sum->crc;
}
