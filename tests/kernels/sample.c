#include "tests/kernels/sample.h"

#include "tests/kernels/reference.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

uint64_t random_below(Random *random, uint64_t limit)
{
    random->state = random->state * 6364136223846793005U + 1442695040888963407U;
    uint64_t mixed = (random->state ^ random->state >> 32) * 0x9e3779b97f4a7c15U;
    return (uint64_t)((unsigned __int128)mixed * limit >> 64);
}

size_t random_size(Random *random, size_t limit)
{
    size_t bound = limit >> random_below(random, 64 - __builtin_clzl(limit));
    return 1 + random_below(random, bound);
}

void random_bytes(Random *random, uint8_t *out, size_t size)
{
    for (size_t i = 0; i < size; i++)
        out[i] = (uint8_t)random_below(random, 256);
}

void random_floats(Random *random, uint8_t *out, size_t count, KernelFloat type)
{
    size_t size = kernel_float_size(type);
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = (uint32_t)random_below(random, 1UL << 8 * size);
        if (random_below(random, 2))
            bits = (bits & ~0U << random_below(random, 8 * size)) + (uint32_t)random_below(random, 3) - 1;
        memcpy(out + i * size, &bits, size);
    }
}

void random_weights(Random *random, uint8_t *out, size_t count, KernelFloat type, int exponent)
{
    int digits = 1 + (int)random_below(random, 24);
    for (size_t i = 0; i < count;) {
        bool zeros = random_below(random, 8) == 0;
        for (size_t end = i + random_size(random, count - i); i < end; i++) {
            double fraction = ldexp((double)random_below(random, (2UL << digits) + 1), -digits) - 1;
            reference_store(out, i, ldexp(zeros ? 0 * fraction : fraction, exponent), type);
        }
    }
}

void *sample_allocate(size_t size)
{
    void *memory = calloc(size ? size : 1, 1);
    if (!memory)
        abort();
    return memory;
}

/* Fills part `index`, which starts at `column` of each row. */
static void fill_part(Scattered *scattered, size_t index, size_t column, size_t row_size, size_t shift,
                      const uint8_t *bytes)
{
    KernelPart *part = &scattered->parts[index];
    size_t begin = scattered->input.skip;
    size_t end = begin + scattered->input.length;
    size_t used = 0;
    for (size_t row = 0, start = column; start < end; row++, start += row_size)
        used = row * part->stride + (end - start < part->run ? end - start : part->run);
    uint8_t *data = (scattered->blocks[index] = sample_allocate(shift + used)) + shift;
    for (size_t row = 0, start = column; start < end; row++, start += row_size) {
        for (size_t i = 0; i < part->run && start + i < end; i++)
            data[row * part->stride + i] = start + i < begin ? 0xee : bytes[start + i - begin];
    }
    part->data = data;
}

Scattered scattered_make(Random *random, const uint8_t *bytes, size_t size)
{
    size_t count = random_size(random, random_below(random, 8) ? 6 : 100);
    size_t unit = random_below(random, 2) ? 1 : 16;
    size_t longest = random_size(random, 2 * size / count / unit + 1);
    Scattered scattered = {
        .parts = sample_allocate(count * sizeof(KernelPart)),
        .blocks = sample_allocate(count * sizeof(uint8_t *)),
    };
    size_t row_size = 0;
    size_t never_empty = random_below(random, count);
    for (size_t i = 0; i < count; i++) {
        bool empty = i != never_empty && random_below(random, 8) == 0;
        size_t run = empty ? 0 : unit * (1 + random_below(random, longest));
        size_t gap = random_below(random, 2) * random_below(random, run + 2);
        scattered.parts[i] = (KernelPart){.run = run, .stride = run + gap};
        row_size += run;
    }
    size_t skip = random_below(random, 2 * row_size) / unit * unit;
    scattered.input = (KernelInput){scattered.parts, count, skip, size};
    for (size_t i = 0, column = 0; i < count; column += scattered.parts[i++].run)
        fill_part(&scattered, i, column, row_size, random_below(random, 32), bytes);
    return scattered;
}

void scattered_free(Scattered *scattered)
{
    for (size_t i = 0; i < scattered->input.part_count; i++)
        free(scattered->blocks[i]);
    free(scattered->blocks);
    free(scattered->parts);
}
