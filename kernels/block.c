/* Reading GGUF's blocks. block.h draws their layouts. */
#include "kernels/block.h"

size_t kernel_block_elements(KernelBlock format)
{
    return block_is_searched(format) ? SPAN : group_size(format);
}

size_t kernel_block_bytes(KernelBlock format)
{
    return block_bytes(format);
}

bool kernel_block_is_searched(KernelBlock format)
{
    return block_is_searched(format);
}

static uint32_t half_at(const uint8_t *bytes)
{
    return bytes[0] | (uint32_t)bytes[1] << 8;
}

size_t kernel_find_unsound_block(const void *blocks, size_t count, KernelBlock format)
{
    size_t size = block_bytes(format);
    const uint8_t *scales = (const uint8_t *)blocks + (format == KERNEL_Q6_K ? size - 2 : 0);
    size_t index = 0;
    while (index < count && (half_at(scales + index * size) & FP16_INFINITY) != FP16_INFINITY)
        index++;
    return index;
}

static float small_value(const uint8_t *block, size_t i, KernelBlock format)
{
    float d = fp16_value(half_at(block));
    if (format == KERNEL_Q8_0)
        return d * (float)(int8_t)block[2 + i];
    const uint8_t *last = block + block_bytes(format) - 16;
    int code = last[i % 16] >> i / 16 * 4 & 0xf;
    if (format == KERNEL_Q4_0)
        return d * (float)(code - 8);
    code |= ((last - 4)[i / 8] >> i % 8 & 1) << 4;
    return format == KERNEL_Q5_0 ? d * (float)(code - 16) : d * (float)code + fp16_value(half_at(block + 2));
}

static float value_with_offset(const uint8_t *block, size_t i, KernelBlock format)
{
    size_t group = i / 32;
    const uint8_t *packed = block + 4 + group % 4;
    int a = group < 4 ? packed[0] & 63 : (packed[8] & 0xf) | packed[0] >> 6 << 4;
    int b = group < 4 ? packed[4] & 63 : packed[8] >> 4 | packed[4] >> 6 << 4;
    int code = block[block_bytes(format) - 128 + group / 2 * 32 + i % 32] >> group % 2 * 4 & 0xf;
    if (format == KERNEL_Q5_K)
        code |= (block[16 + i % 32] >> group & 1) << 4;
    return fp16_value(half_at(block)) * (float)a * (float)code - fp16_value(half_at(block + 2)) * (float)b;
}

static float signed_value(const uint8_t *block, size_t i)
{
    size_t half = i / 128;
    size_t quarter = i / 32 % 4;
    int low = block[64 * half + i % 64] >> quarter / 2 * 4 & 0xf;
    int high = block[128 + 32 * half + i % 32] >> 2 * quarter & 3;
    return fp16_value(half_at(block + 208)) * (float)(int8_t)block[192 + i / 16] *
           (float)((low | high << 4) - 32);
}

void kernel_decode(float *out, const void *blocks, size_t count, KernelBlock format)
{
    size_t elements = kernel_block_elements(format);
    for (const uint8_t *block = blocks; count--; block += block_bytes(format), out += elements)
        for (size_t i = 0; i < elements; i++)
            out[i] = format == KERNEL_Q6_K       ? signed_value(block, i)
                     : block_is_searched(format) ? value_with_offset(block, i, format)
                                                 : small_value(block, i, format);
}
