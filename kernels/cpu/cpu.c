#include "kernels/cpu/cpu.h"

#include "kernels/block.h"
#include "kernels/cpu/tile.h"
#include "kernels/cursor.h"
#include "kernels/scaled.h"

enum {
    PARALLEL_BYTES = 2 << 20, /* a smaller job is over too soon to be worth waking a thread */
    PIECE_ELEMENTS = 256 << 10,
    SEARCH_ELEMENTS = 8 << 10, /* a piece of the K-quants' search, which is always worth all cores */
    SHORT_RUN = 128, /* bytes; shorter runs are gathered first, so that the vector loops get long spans */
    SCRATCH_BYTES = 1024,
    SUM_ELEMENTS = 4096,
    TILE_BYTES = 32 << 10,
    PIECE_TILES = 16,
    LARGE_ITEM = 64, /* bytes; a larger item is worth a memcpy of its own */
};

typedef struct {
    const Loops *loops;
    const Job *job;
    Tiling tiling;
} Work;

typedef struct {
    Cursor cursor;
    const Formula *formula;
    uint8_t scratch[SCRATCH_BYTES];
} Reader;

static void reader_start(Reader *reader, const Job *job, size_t input, size_t element)
{
    reader->cursor = cursor_at(&job->inputs[input], element * job->formula.in_bits / 8);
    reader->formula = &job->formula;
}

/* Returns the next elements, contiguous, and lowers `count` to how many there are. They come straight from
 * the source where it has a long enough run, which is what fuses the gather into the kernel. */
static const uint8_t *reader_next(Reader *reader, size_t *count)
{
    unsigned bits = reader->formula->in_bits;
    size_t size = *count * bits / 8;
    size_t run = cursor_run(&reader->cursor);
    const uint8_t *span = reader->scratch;
    if (run >= size || run >= SHORT_RUN) {
        /* Eight bytes are whole elements, and whole pairs of them for 4-bit packing. */
        size = run >= size ? size : run / 8 * 8;
        span = cursor_data(&reader->cursor);
        cursor_skip(&reader->cursor, size);
    } else {
        size = size_min(size, sizeof reader->scratch);
        cursor_copy(&reader->cursor, reader->scratch, size);
    }
    *count = size * 8 >> __builtin_ctz(bits);
    return span;
}

/* Raises an absmax to the given magnitude bits. Atomic, since pieces of a job may share a group. */
static void absmax_raise(void *absmax, uint32_t magnitude)
{
    typedef uint32_t __attribute__((may_alias)) FloatBits;
    FloatBits *bits = (FloatBits *)absmax;
    uint32_t seen = __atomic_load_n(bits, __ATOMIC_RELAXED);
    while (seen < magnitude) {
        if (__atomic_compare_exchange_n(bits, &seen, magnitude, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
            break;
    }
}

static void map_span(const Work *work, size_t element, size_t group, const uint8_t *in, size_t count)
{
    const Job *job = work->job;
    const Formula *formula = &job->formula;
    uint8_t *out = job_output_at(job, element);
    if (formula->operation == OP_CAST) {
        work->loops->cast(out, formula->to, in, formula->from, count);
    } else if (formula->operation == OP_ABSMAX) {
        absmax_raise((float *)job->out + group, work->loops->absmax(in, formula->from, count));
    } else if (formula->operation == OP_QUANTIZE) {
        float factor = quant_factor(formula->quant, job->scales[group]);
        work->loops->quantize(out, in, formula->quant, factor, count);
    } else {
        work->loops->dequantize(out, formula->to, in, formula->code, job->scales[group], count);
    }
}

static void map_range(const Work *work, size_t begin, size_t end)
{
    KernelGroups groups = work->job->groups;
    size_t group = groups.size ? (groups.first + begin) / groups.size : 0;
    size_t group_end = groups.size ? (group + 1) * groups.size - groups.first : end;
    Reader reader;
    reader_start(&reader, work->job, 0, begin);
    while (begin < end) {
        size_t count = size_min(end, group_end) - begin;
        const uint8_t *in = reader_next(&reader, &count);
        map_span(work, begin, group, in, count);
        begin += count;
        if (begin == group_end) {
            group++;
            group_end += groups.size;
        }
    }
}

static void reduce_block(const Work *work, size_t begin, size_t size)
{
    const Job *job = work->job;
    float sums[SUM_ELEMENTS];
    for (size_t i = 0; i < SUM_ELEMENTS; i++)
        sums[i] = -0.0F; /* the zero that changes nothing it is added to */
    for (size_t input = 0; input < job->input_count; input++) {
        Reader reader;
        reader_start(&reader, job, input, begin);
        for (size_t done = 0; done < size;) {
            size_t count = size - done;
            const uint8_t *in = reader_next(&reader, &count);
            work->loops->add(sums + done, in, job->formula.from, count);
            done += count;
        }
    }
    work->loops->divide(job_output_at(job, begin), job->formula.to, sums, job->formula.divisor, size);
}

/* A span that lies across runs, or that the window ends in, is gathered and filled up with zeros. */
static void encode_range(const Work *work, size_t begin, size_t end)
{
    const Formula *formula = &work->job->formula;
    size_t size = kernel_float_size(formula->from);
    Cursor cursor = cursor_at(work->job->inputs, begin * size);
    for (size_t count; begin < end; begin += count) {
        uint8_t *out = job_output_at(work->job, begin);
        count = size_min(end - begin, cursor_run(&cursor) / size) / SPAN * SPAN;
        if (count) {
            work->loops->encode(out, formula->block, cursor_data(&cursor), formula->from, count / SPAN);
            cursor_skip(&cursor, count * size);
            continue;
        }
        uint8_t weights[SPAN * sizeof(float)] = {0};
        uint8_t blocks[MOST_SPAN_BYTES];
        count = size_min(end - begin, SPAN);
        cursor_copy(&cursor, weights, count * size);
        work->loops->encode(blocks, formula->block, weights, formula->from, 1);
        memcpy(out, blocks, output_bytes(formula, count));
    }
}

static size_t piece_elements(const Job *job)
{
    return job->formula.operation == OP_SEARCH ? SEARCH_ELEMENTS : PIECE_ELEMENTS;
}

static void run_elements(void *context, size_t piece)
{
    const Work *work = context;
    size_t begin = piece * piece_elements(work->job);
    size_t end = size_min(begin + piece_elements(work->job), job_elements(work->job));
    if (work->job->formula.operation == OP_GATHER) {
        Cursor cursor = cursor_at(work->job->inputs, begin);
        cursor_copy(&cursor, job_output_at(work->job, begin), end - begin);
    } else if (work->job->formula.operation == OP_REDUCE) {
        for (; begin < end; begin += SUM_ELEMENTS)
            reduce_block(work, begin, size_min(SUM_ELEMENTS, end - begin));
    } else if (makes_blocks(&work->job->formula)) {
        encode_range(work, begin, end);
    } else {
        map_range(work, begin, end);
    }
}

static void transpose_small_items(const Work *work, const Tile *tile)
{
    uint8_t buffer[TILE_BYTES];
    tile_gather(tile, work->job, buffer);
    KernelMatrix block = {tile->size[AXIS_ROW], tile->size[AXIS_COLUMN], tile->size[AXIS_BYTE]};
    uint8_t *out = job_output_at(work->job, tile_output_offset(tile, work->job));
    size_t out_stride = work->job->matrix.rows * block.item_size;
    size_t in_stride = block.columns * block.item_size;
    for (size_t offset = 0; offset < tile_bytes(tile); offset += block.rows * in_stride)
        work->loops->transpose(out + offset, out_stride, buffer + offset, in_stride, block);
}

static void transpose_large_items(const Job *job, const Tile *tile)
{
    KernelMatrix matrix = job->matrix;
    size_t in_stride = matrix.columns * matrix.item_size;
    size_t out_stride = matrix.rows * matrix.item_size;
    Cursor cursor = cursor_at(job->inputs, tile_input_offset(tile, job));
    uint8_t *out = job_output_at(job, tile_output_offset(tile, job));
    for (size_t i = 0; i < tile->size[AXIS_MATRIX]; i++) {
        for (size_t row = 0; row < tile->size[AXIS_ROW]; row++) {
            uint8_t *top = out + i * matrix.columns * out_stride + row * matrix.item_size;
            for (size_t column = 0; column < tile->size[AXIS_COLUMN]; column++)
                cursor_copy(&cursor, top + column * out_stride, tile->size[AXIS_BYTE]);
            cursor_skip(&cursor, in_stride - tile->size[AXIS_COLUMN] * tile->size[AXIS_BYTE]);
        }
    }
}

static void run_tiles(void *context, size_t piece)
{
    const Work *work = context;
    size_t end = size_min((piece + 1) * PIECE_TILES, work->tiling.count);
    for (size_t index = piece * PIECE_TILES; index < end; index++) {
        Tile tile = tiling_tile(&work->tiling, index);
        if (work->job->matrix.item_size > LARGE_ITEM)
            transpose_large_items(work->job, &tile);
        else
            transpose_small_items(work, &tile);
    }
}

/* A piece is PRODUCT_ROWS rows. */
static void run_product(void *context, size_t piece)
{
    const Work *work = context;
    const Job *job = work->job;
    size_t top = piece * PRODUCT_ROWS;
    _Alignas(64) float block[PRODUCT_ROWS * PRODUCT_COLUMNS];
    for (size_t column = 0; column < job->product.columns; column += PRODUCT_COLUMNS) {
        KernelProduct product = product_block(job->product, top, column, PRODUCT_ROWS, PRODUCT_COLUMNS);
        work->loops->multiply(block, &product);
        for (size_t i = 0; i < product.rows; i++) {
            float *sums = block + i * PRODUCT_COLUMNS;
            work->loops->add(sums, job_input_cell(job, top + i, column), job->formula.from, product.columns);
            work->loops->cast(job_output_cell(job, top + i, column), job->formula.to, (const uint8_t *)sums,
                              KERNEL_FP32, product.columns);
        }
    }
}

void cpu_run(const Loops *loops, const Job *job)
{
    Work work = {.loops = loops, .job = job};
    KernelTask *task = run_elements;
    size_t pieces = divide_up(job_elements(job), piece_elements(job));
    if (job->formula.operation == OP_TRANSPOSE) {
        work.tiling = tiling_plan(job, TILE_BYTES);
        task = run_tiles;
        pieces = divide_up(work.tiling.count, PIECE_TILES);
    } else if (job->formula.operation == OP_ADD_PRODUCT) {
        task = run_product;
        pieces = divide_up(job->product.rows, PRODUCT_ROWS);
    }
    if (job_input_bytes(job) >= PARALLEL_BYTES || job->formula.operation == OP_SEARCH) {
        kernel_parallel_for(pieces, task, &work);
        return;
    }
    for (size_t piece = 0; piece < pieces; piece++)
        task(&work, piece);
}
