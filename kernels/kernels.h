/* Gather, cast, reduce, multiply, quantize and transpose on plain memory. Every back end gives the same bits.
 *
 * These hold for every kernel:
 * - Any number of threads may call at once, on one device. Large jobs are spread over all cores.
 * - No pointer to tensor data need be aligned. Output must not overlap the input, and is contiguous unless
 *   it has a stride.
 * - Input may be read on other threads and with resources held, so a SIGBUS handler must mend the mapping
 *   and return; it must not jump out.
 * - The result is false only on a "cuda" device whose GPU failed; kernel_device_error() then says why, and
 *   the output is undefined. Sizes that break a contract below are the caller's bug, and are asserted.
 * - Rounding is to nearest, ties to even. A computed NaN is 0x7fc00000, 0x7e00 (fp16) or 0x7fc0 (bf16). */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* ---- Devices ---- */

typedef struct KernelDevice KernelDevice;

/* Told, at most once and on any thread, why "auto" goes on without the GPU. */
typedef void KernelNotice(void *context, const char *message);

/* Opens "auto", "cpu", "cuda" or "cuda:N". Starts no thread and does not touch CUDA, so the process may fork
 * afterwards. `notice` may be NULL. Returns NULL with errno EINVAL for any other name, or with ENOMEM. */
KernelDevice *kernel_device_open(const char *name, KernelNotice *notice, void *context);

/* No kernel may be running on the device. Accepts NULL. */
void kernel_device_close(KernelDevice *device);

/* Whether the device can run kernels; only "cuda" can fail. The GPU is tried in a child process, so the
 * caller may still fork. Call it before the first kernel. */
bool kernel_device_probe(KernelDevice *device);

/* Why the probe or a kernel failed, and the way out. The device owns the text. */
const char *kernel_device_error(KernelDevice *device);

/* Where kernels run at present: "cpu" or "cuda:N". The device owns the text. */
const char *kernel_device_name(KernelDevice *device);

/* Whether jobs may go to a GPU, which is fast only if each has some MiB. */
bool kernel_device_wants_large_jobs(KernelDevice *device);

/* The back ends built in, such as "scalar avx2 cuda". */
const char *kernel_back_ends(void);

/* ---- Input ---- */

typedef enum { KERNEL_FP32, KERNEL_FP16, KERNEL_BF16 } KernelFloat;

static inline size_t kernel_float_size(KernelFloat type)
{
    return type == KERNEL_FP32 ? 4 : 2;
}

/* One element of an array, at any alignment. */
float kernel_float_load(const void *array, size_t index, KernelFloat type);
void kernel_float_store(void *array, size_t index, float value, KernelFloat type);

/* Gives row r the `run` bytes at data + r * stride. The run may be empty, and the stride zero. */
typedef struct {
    const void *data;
    size_t run;
    size_t stride;
} KernelPart;

/* A window on a stream of rows, each of which is its parts side by side:
 *
 *             part 0    part 1
 *     row 0   . . . . | . x x x      skip = 5
 *     row 1   x x x x | x x x x      length = 13
 *     row 2   x x . . | . . . .
 *
 * A merge has a part for each shard; a split has one part whose run is less than its stride; plain memory is
 * one part whose run is its size. No byte outside the window is touched. The window holds whole elements,
 * though an element may lie across parts. */
typedef struct {
    const KernelPart *parts;
    size_t part_count;
    size_t skip;
    size_t length;
} KernelInput;

/* Plain memory as an input, valid to the end of the enclosing block. Evaluates `size` twice. */
#define KERNEL_PLAIN(data, size) (&(KernelInput){&(KernelPart){(data), (size), 0}, 1, 0, (size)})

/* ---- Moving and casting ---- */

bool kernel_gather(KernelDevice *device, void *out, const KernelInput *in);

/* As Tensor.to. Between equal types it is a gather, and NaNs keep their bits. */
bool kernel_cast(KernelDevice *device, void *out, KernelFloat to, const KernelInput *in, KernelFloat from);

typedef enum { KERNEL_SUM, KERNEL_MEAN } KernelReduction;

/* Adds `count` (1 to 4096) inputs of equal length in fp32, first to last, divides by `count` for a mean, and
 * rounds once to `type`. */
bool kernel_reduce(KernelDevice *device, void *out, const KernelInput *inputs, size_t count, KernelFloat type,
                   KernelReduction reduction);

typedef struct {
    size_t rows;
    size_t columns;
    size_t item_size; /* bytes: one element for a matrix transpose, a whole row to reorder rows */
} KernelMatrix;

/* Turns [batch, rows, columns] items into [batch, columns, rows]. The window holds whole matrices. For some
 * rows of a large matrix's transpose, pass those columns as a strided input. */
bool kernel_transpose(KernelDevice *device, void *out, const KernelInput *in, KernelMatrix matrix);

/* ---- Multiplying ---- */

enum { KERNEL_MAX_RANK = 4096 };

/* scale * left @ right, a matrix of [rows, columns]. */
typedef struct {
    size_t rows;
    size_t columns;
    size_t rank;       /* 1 to KERNEL_MAX_RANK */
    const float *left; /* [rows, rank], contiguous and aligned */
    const void *right; /* [rank, columns] of fp32 */
    size_t right_stride;
    float scale;
} KernelProduct;

/* Adds the product to the matrix whose rows are the runs of `in`. An element's terms are summed in fp32,
 * first to last, each by one fused multiply-add. That sum is scaled, added to the input, and rounded to `to`.
 * So an element is the same in whichever block of a larger matrix it is computed. Strides are in bytes. */
bool kernel_add_product(KernelDevice *device, void *out, size_t out_stride, KernelFloat to, KernelPart in,
                        KernelFloat from, KernelProduct product);

/* ---- Quantizing ---- */

/* How a window falls on the consecutive groups (or rows) that each share a scale. Arrays with an entry for
 * each group begin at the group of the window's first element. */
typedef struct {
    size_t size;  /* elements in a group */
    size_t first; /* the place of the window's first element in its group: less than `size` */
} KernelGroups;

/* How many groups a window of `elements` touches. */
static inline size_t kernel_group_count(KernelGroups groups, size_t elements)
{
    return elements ? (groups.first + elements - 1) / groups.size + 1 : 0;
}

/* How a quantized value is stored. Four-bit codes lie two to a byte. */
typedef enum {
    KERNEL_INT8,
    KERNEL_INT4,  /* the first of a pair in the high nibble; the other codes have it in the low one */
    KERNEL_UINT8, /* the value plus 128 */
    KERNEL_UINT4, /* the value plus 8 */
    KERNEL_E4M3,
    KERNEL_E2M1,
} KernelCode;

unsigned kernel_code_bits(KernelCode code);

/* The numbers are part of cache keys. scaled.h has the arithmetic. */
typedef enum {
    KERNEL_GROUPWISE, /* DeepSpeed's: 2 to 8 bits, always as INT8 */
    KERNEL_ROWWISE,   /* GLM-130B's: INT8 or INT4 */
    KERNEL_PACKED,    /* compressed-tensors' integers: UINT8 or UINT4 */
    KERNEL_FP8,       /* compressed-tensors' E4M3, with a scale in the weights' type */
    KERNEL_FP8_BLOCK, /* DeepSeek's E4M3, computed in fp32 */
} KernelScheme;

typedef struct {
    KernelScheme scheme;
    int bits;
    KernelFloat type; /* of the weights */
} KernelQuant;

/* Raises each group's entry to the largest magnitude that the window has in that group. Begin with zeros, and
 * call once for each window of a large group. An entry that met an infinity or a NaN stays infinite. */
bool kernel_absmax(KernelDevice *device, float *absmax, const KernelInput *in, KernelFloat type,
                   KernelGroups groups);

/* False if the group holds an infinity or a NaN, or if its row-wise scale would overflow fp16. */
bool kernel_can_quantize(KernelQuant quant, float absmax);

/* A group's stored scale, which its type holds exactly: a weight is about its code times this. */
float kernel_quant_scale(KernelQuant quant, float absmax);
KernelFloat kernel_quant_scale_type(KernelQuant quant);
KernelCode kernel_quant_code(KernelQuant quant);

/* Quantizes a window, given the absmax of each whole group that it touches; all must pass
 * kernel_can_quantize(). With two values a byte, the window's element count and both fields of `groups` are
 * even. */
bool kernel_quantize(KernelDevice *device, void *out, const KernelInput *in, KernelQuant quant,
                     KernelGroups groups, const float *absmax);

/* Each code times its group's scale, in fp32, and then rounded to `to`. `groups` counts values, not bytes, so
 * both of its fields are even at 4 bits. */
bool kernel_dequantize(KernelDevice *device, void *out, KernelFloat to, const KernelInput *in,
                       KernelCode code, KernelGroups groups, const float *scales);

/* ---- GGUF's blocks, which hold their own scales ---- */

typedef enum {
    KERNEL_Q8_0,
    KERNEL_Q4_0,
    KERNEL_Q5_0,
    KERNEL_Q5_1,
    KERNEL_Q4_K,
    KERNEL_Q5_K,
    KERNEL_Q6_K,
} KernelBlock;

size_t kernel_block_elements(KernelBlock format);
size_t kernel_block_bytes(KernelBlock format);

/* Whether its scales come from a search, which takes some twenty times as long as any other kernel. */
bool kernel_block_is_searched(KernelBlock format);

/* Encodes a window of whole blocks. A block that has a NaN or a magnitude beyond fp16's gets an infinite
 * scale. */
bool kernel_encode(KernelDevice *device, void *out, KernelBlock format, const KernelInput *in,
                   KernelFloat from);

/* The index of the first of `count` blocks whose scale is not finite; `count` if there is none. */
size_t kernel_find_unsound_block(const void *blocks, size_t count, KernelBlock format);

/* The values that blocks stand for. It serves only to measure their error, so it is plain C. */
void kernel_decode(float *out, const void *blocks, size_t count, KernelBlock format);

/* ---- Threads ---- */

typedef void KernelTask(void *context, size_t index);

/* Runs task(context, i) for each i below `count`, started in rising order, and returns when all have ended.
 * The caller works too, helped by whichever threads of one process-wide pool are idle, so calls may nest and
 * come from many threads at once. The pool starts on first need, and again in the child of a fork; if it
 * cannot, the caller does everything. Its threads block all signals but those of faults. */
void kernel_parallel_for(size_t count, KernelTask *task, void *context);

/* The most threads that one loop runs on: the cores that the caller may use at present, or fewer under
 * `ulimit -v`. */
size_t kernel_thread_count(void);
