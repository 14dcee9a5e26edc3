/* A recipe is a small immutable tree that can produce any byte range of something: a tensor, a record, a
 * whole virtual file. Making one reads no data, and its size is known at once.
 *
 * Constructors allocate in `arena` and may share, or see through, their arguments, which must outlive the
 * result. They simplify as they go: a slice of a concatenation holds only the parts it covers, rows that
 * touch become a slice, a cast to the same type is its input. A range outside its input is refused.
 * A `label` names a tensor in the message of a failed read.
 */
#pragma once

#include <stdint.h>

#include "kernels/kernels.h"
#include "reshard/base/dtype.h"
#include "reshard/recipe/source.h"

typedef struct Recipe Recipe;

uint64_t recipe_size(const Recipe *recipe);

/* ---- Bytes as they are ---- */

const Recipe *recipe_literal(Arena *arena, const void *bytes, size_t size); /* copies them */
const Recipe *recipe_zeros(Arena *arena, uint64_t size);
const Recipe *recipe_source(Arena *arena, Source *source); /* the whole file */

/* The source whose whole file the recipe is, or NULL. */
Source *recipe_as_source(const Recipe *recipe);

/* A raw deflate stream, which must give exactly `size` bytes with this CRC-32 (0: unknown). Spills to disk
 * when first read. */
const Recipe *recipe_inflate(Arena *arena, const Recipe *stream, uint64_t size, uint32_t crc,
                             const char *label);

/* `bytes`, known to be an archive's record with this CRC-32 (0: unknown). A CRC pass that covers it whole
 * checks it, so that damage never gains a fresh, valid CRC. audit.h checks it for any reader. The names are
 * for messages; `archive` is not copied. */
const Recipe *recipe_record(Arena *arena, const Recipe *bytes, uint32_t crc, const char *name,
                            const char *archive);

/* ---- Bytes rearranged ---- */

const Recipe *recipe_slice(Arena *arena, const Recipe *whole, uint64_t offset, uint64_t size);
const Recipe *recipe_concat(Arena *arena, const Recipe *const *parts, size_t count);

/* Row i takes `run` bytes at `offset + i * stride` of `from`. The stride may be 0, or less than the run. */
typedef struct {
    const Recipe *from;
    uint64_t offset;
    uint64_t stride;
    uint64_t run;
} RowPart;

/* `rows` rows, each the parts side by side: one part cuts columns out of a matrix, several join them. */
const Recipe *recipe_rows(Arena *arena, const RowPart *parts, size_t count, uint64_t rows);

/* [batch][rows][columns] items of `item` bytes, as [batch][columns][rows]. */
const Recipe *recipe_transpose(Arena *arena, const Recipe *input, uint64_t batch, uint64_t rows,
                               uint64_t columns, uint64_t item);

/* ---- Bytes computed; types are FLOAT32, FLOAT16 or BFLOAT16 ---- */

const Recipe *recipe_cast(Arena *arena, const Recipe *input, const DType *from, const DType *to);

typedef enum {
    COMBINE_EQUAL, /* the first copy; reading a range where the others differ fails, naming replicas= */
    COMBINE_SUM,
    COMBINE_MEAN,
    COMBINE_CHECKED, /* as COMBINE_EQUAL for copies that are no replicas; the label is the whole message */
} Combine;

static inline bool combine_compares(Combine how)
{
    return how == COMBINE_EQUAL || how == COMBINE_CHECKED;
}

/* Comparing goes by bytes, and takes any type. */
const Recipe *recipe_combine(Arena *arena, Combine how, const Recipe *const *copies, size_t count,
                             const DType *dtype, const char *label);

/* scale * left @ right, of float32 matrices [rows, rank] and [rank, columns]. */
typedef struct {
    const Recipe *left;
    const Recipe *right;
    uint64_t rank;
    float scale;
} Factors;

/* A matrix of [rows, columns] plus that product, summed in float32 and rounded once. None may be empty. */
const Recipe *recipe_add_product(Arena *arena, const Recipe *matrix, const DType *from, const DType *to,
                                 Factors factors);

/* A float32 matrix with each row, or each column, scaled to its Euclidean length in the float32 `lengths`. */
const Recipe *recipe_rescale_rows(Arena *arena, const Recipe *matrix, const Recipe *lengths);
const Recipe *recipe_rescale_columns(Arena *arena, const Recipe *matrix, const Recipe *lengths);

typedef struct {
    const Recipe *values;
    const Recipe *scales;
} Quantized;

/* DeepSpeed's scheme over `groups` equal runs. Values: int8. Scales: one float32 a group, the reciprocal of
 * what the values were multiplied by. A NaN or an infinity fails the read. */
Quantized recipe_quantize_groups(Arena *arena, const Recipe *input, const DType *dtype, uint64_t groups,
                                 int bits, const char *label);

/* GLM-130B's scheme. Values: int8, two to a byte at 4 bits. Scales: one float16 a row. */
Quantized recipe_quantize_rows(Arena *arena, const Recipe *input, const DType *dtype, uint64_t rows, int bits,
                               const char *label);

/* The parts of a matrix that each share a scale. The scales lie in row-major order. */
typedef struct {
    uint64_t rows;    /* in a tile; those at the bottom may have fewer */
    uint64_t columns; /* in a tile */
    uint64_t across;  /* tiles in a row of the matrix */
} ScaleTiles;

/* Any scheme of the kernels. */
Quantized recipe_quantize_tiles(Arena *arena, const Recipe *input, KernelQuant quant, ScaleTiles tiles,
                                const char *label);

typedef struct {
    KernelCode code;
    const DType *scale_type; /* a float, or a byte that is the power of two plus 127 */
    ScaleTiles tiles;
    uint64_t first_row; /* the place of the first row in its tile */
} Decoding;

/* Each code times its scale, rounded once to `to`. */
const Recipe *recipe_dequantize(Arena *arena, Quantized input, Decoding decoding, const DType *to);

/* GGUF's blocks, and their values in float32. A weight that fp16 could not hold fails the read. */
const Recipe *recipe_encode_blocks(Arena *arena, const Recipe *input, const DType *dtype, KernelBlock format,
                                   const char *label);
const Recipe *recipe_decode_blocks(Arena *arena, const Recipe *blocks, KernelBlock format);

KernelFloat kernel_float(const DType *dtype); /* refuses any other type */

/* ---- Checksums and caching ---- */

/* Whether the CRC-32 follows from literals and the CRCs of whole source records, with no data read. */
bool recipe_known_crc(const Recipe *recipe, uint32_t *crc);

/* The four little-endian bytes of the CRC-32 of `data`, worked out when first read and then remembered. */
const Recipe *recipe_crc(Arena *arena, const Recipe *data);

/* `body`, which holds all these recipe_crc() nodes: reading any of it works them out in one parallel pass. */
const Recipe *recipe_directory(Arena *arena, const Recipe *body, const Recipe *const *crcs, size_t count);

/* Marks bytes that the cache may keep: one tensor's bytes, or a file that is passed through. */
const Recipe *recipe_cached(Arena *arena, const Recipe *recipe);

/* ---- For parsers; these read data, on the calling thread, and refuse if that fails ---- */

/* Asks storage for a range and does not wait, so that scattered fetches cost one round trip, not one each. */
void recipe_expect(const Recipe *recipe, uint64_t offset, size_t size);

void recipe_fetch(const Recipe *recipe, uint64_t offset, size_t size, void *out);

/* All of it, followed by a NUL. A record's CRC is checked. */
char *recipe_load(Arena *arena, const Recipe *recipe);
