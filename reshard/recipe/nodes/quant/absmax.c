#include "reshard/recipe/nodes/quant/absmax.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "reshard/recipe/nodes/input.h"

/* A magnitude has no sign, so that bit marks a Once that holds one. */
#define KNOWN 0x80000000U

enum { SMALL_TILE = 256, SMALL_BAND = STEP / 2, MOST_ENTRIES = 4 << 20 };

static atomic_size_t all_entries;

static size_t entry_count(const Absmax *self)
{
    return absmax_bands(self) * self->tiles.across;
}

static void free_table(void *absmax)
{
    Absmax *self = absmax;
    all_entries -= self->table ? entry_count(self) : 0;
    free(self->table);
}

Absmax *absmax_new(Arena *arena, const Recipe *input, KernelQuant quant, ScaleTiles tiles, const char *label)
{
    Absmax *self = NEW(arena, Absmax);
    *self = (Absmax){input, arena_strdup(arena, label), quant, tiles, NULL};
    arena_defer(arena, free_table, self);
    return self;
}

/* ---- Measuring ---- */

static bool measure_groups(Reading *reading, const Absmax *self, Range rest, float *absmax)
{
    uint64_t start = rest.offset;
    uint64_t size = absmax_group_bytes(self);
    memset(absmax, 0, rest.size / size * sizeof *absmax);
    while (rest.size) {
        SCRATCH_SCOPE;
        uint64_t done = rest.offset - start;
        KernelGroups groups = {self->tiles.columns, done % size / kernel_float_size(self->quant.type)};
        KernelInput in;
        if (!input_from_range(reading, range_take(&rest, STEP), &in) ||
            !reading_ran_kernel(
                reading,
                kernel_absmax(reading_device(reading), absmax + done / size, &in, self->quant.type, groups),
                0))
            return false;
    }
    return reading_check(reading);
}

static bool measure_band(Reading *reading, const Absmax *self, Range band, float *absmax)
{
    SCRATCH_SCOPE;
    size_t count = band.size / absmax_group_bytes(self);
    float *of_groups = scratch_take(count * sizeof *of_groups, reading->error);
    if (!of_groups || !measure_groups(reading, self, band, of_groups))
        return false;
    memset(absmax, 0, self->tiles.across * sizeof *absmax);
    for (const float *row = of_groups; row < of_groups + count; row += self->tiles.across)
        for (size_t i = 0; i < self->tiles.across; i++)
            absmax[i] = MAX(absmax[i], row[i]);
    return true;
}

static bool measure(Reading *reading, const Absmax *self, uint64_t first, size_t count, float *absmax)
{
    uint64_t size = absmax_band_bytes(self);
    Range rest = {self->input, first * size, MIN(count * size, self->input->size - first * size)};
    if (self->tiles.rows == 1)
        return measure_groups(reading, self, rest, absmax);
    for (; rest.size; absmax += self->tiles.across)
        if (!measure_band(reading, self, range_take(&rest, size), absmax))
            return false;
    return true;
}

/* ---- Remembering; the entry of a band's first tile is claimed for all of it ---- */

static Once *table_of(Absmax *self, Error *error)
{
    Once *table = self->table;
    if (table)
        return table;
    Once *fresh = calloc(entry_count(self), sizeof *fresh);
    if (!fresh) {
        error_set(error, ENOMEM, "out of memory");
        return NULL;
    }
    if (atomic_compare_exchange_strong(&self->table, &table, fresh)) {
        all_entries += entry_count(self);
        return fresh;
    }
    free(fresh);
    return table;
}

/* Measures the band at `first`, which the caller has claimed, and as many of the next as are unclaimed. */
static bool measure_claimed(Reading *reading, Absmax *self, uint64_t first, size_t most, float *absmax)
{
    size_t across = self->tiles.across;
    Once *table = self->table + first * across;
    size_t count = 1;
    while (count < most && once_try_claim(&table[count * across]))
        count++;
    bool ok = measure(reading, self, first, count, absmax);
    for (size_t i = count * across; i-- > 0;) {
        unsigned bits;
        memcpy(&bits, &absmax[i], sizeof bits);
        table[i] = ok ? bits | KNOWN : ONCE_OPEN;
    }
    once_wake();
    return ok;
}

static bool recall(Reading *reading, Absmax *self, uint64_t first, size_t count, float *absmax)
{
    size_t across = self->tiles.across;
    Once *table = table_of(self, reading->error);
    for (uint64_t band = first; table && band < first + count; band++, absmax += across) {
        if (once_claim(&table[band * across]) &&
            !measure_claimed(reading, self, band, first + count - band, absmax))
            return false;
        for (size_t i = 0; i < across; i++)
            memcpy(&absmax[i], &(unsigned){table[band * across + i] & ~KNOWN}, sizeof *absmax);
    }
    return table != NULL;
}

/* Tables grow with the model, so they are not made for the smallest tiles, nor without end for bands that are
 * cheap to measure again. */
static bool wants_table(const Absmax *self)
{
    return self->tiles.rows * self->tiles.columns > SMALL_TILE &&
           (self->table || absmax_band_bytes(self) > SMALL_BAND || all_entries < MOST_ENTRIES);
}

const float *absmax_of_bands(Reading *reading, Absmax *self, uint64_t first, size_t count)
{
    size_t across = self->tiles.across;
    float *absmax = scratch_take(count * across * sizeof *absmax, reading->error);
    if (!absmax || !(wants_table(self) ? recall(reading, self, first, count, absmax)
                                       : measure(reading, self, first, count, absmax)))
        return NULL;
    size_t largest = 0;
    for (size_t i = 0; i < count * across; i++)
        largest = absmax[i] > absmax[largest] ? i : largest;
    if (kernel_can_quantize(self->quant, absmax[largest]))
        return absmax;
    bool has_rows = self->quant.scheme == KERNEL_ROWWISE || self->quant.scheme == KERNEL_FP8;
    error_set(reading->error, EIO,
              "%s cannot be quantized: its %s %" PRIu64
              " holds a NaN, an infinity or a value too large to scale; read it without quant=",
              self->label,
              has_rows               ? "row"
              : self->tiles.rows > 1 ? "block"
                                     : "group",
              first * across + largest);
    return NULL;
}

const float *absmax_of_groups(Reading *reading, Absmax *self, uint64_t first, size_t count)
{
    uint64_t across = self->tiles.across;
    uint64_t in_band = across * self->tiles.rows;
    uint64_t band = first / in_band;
    const float *of_tiles = absmax_of_bands(reading, self, band, (first + count - 1) / in_band - band + 1);
    if (!of_tiles || in_band == 1)
        return of_tiles;
    float *absmax = scratch_take(count * sizeof *absmax, reading->error);
    for (size_t done = 0, run; absmax && done < count; done += run) {
        uint64_t group = first + done;
        run = MIN(count - done, across - group % across);
        memcpy(absmax + done, of_tiles + (group / in_band - band) * across + group % across,
               run * sizeof *absmax);
    }
    return absmax;
}
