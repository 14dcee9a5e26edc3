/* The largest magnitude of each tile of a matrix, on which both its codes and its scales rest. Private to
 * this folder. A group is one row of a tile, and a band is one row of tiles. */
#pragma once

#include "reshard/recipe/nodes/node.h"
#include "reshard/recipe/once.h"

typedef struct {
    const Recipe *input;
    const char *label;
    KernelQuant quant;
    ScaleTiles tiles;
    _Atomic(Once *) table; /* an entry for each tile; made by the first read */
} Absmax;

/* The input is not empty, and has whole rows. */
Absmax *absmax_new(Arena *arena, const Recipe *input, KernelQuant quant, ScaleTiles tiles, const char *label);

static inline uint64_t absmax_group_bytes(const Absmax *self)
{
    return self->tiles.columns * kernel_float_size(self->quant.type);
}

static inline uint64_t absmax_band_bytes(const Absmax *self)
{
    return absmax_group_bytes(self) * self->tiles.across * self->tiles.rows;
}

static inline uint64_t absmax_bands(const Absmax *self)
{
    return howmany(self->input->size, absmax_band_bytes(self));
}

/* Those of the tiles of `count` bands, in scratch memory. NULL on failure, or if one cannot be quantized. */
const float *absmax_of_bands(Reading *reading, Absmax *self, uint64_t first, size_t count);

/* The same for the tile of each of `count` groups. */
const float *absmax_of_groups(Reading *reading, Absmax *self, uint64_t first, size_t count);
