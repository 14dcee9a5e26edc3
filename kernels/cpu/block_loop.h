/* The loop that encodes GGUF's blocks, written once for any number of lanes. A back end includes this after
 * defining what block_fit.h needs, and floats_load() and floats_transpose(). */
#pragma once

#include "kernels/block_fit.h"
#include "kernels/cpu/loops.h"

/* Gives x[i] weight i of each of LANES groups. */
ELEMENT void load_groups(Floats *x, const uint8_t *in, size_t size, KernelFloat from)
{
    for (size_t first = 0; first < size; first += LANES) {
        Floats square[LANES];
#pragma GCC unroll 8
        for (size_t group = 0; group < LANES; group++)
            square[group] = floats_load(in + (group * size + first) * kernel_float_size(from), from);
        floats_transpose(x + first, square);
    }
}

ELEMENT void encode_as(uint8_t *out, const uint8_t *in, KernelFloat from, size_t spans, KernelBlock format)
{
    size_t size = group_size(format);
    size_t groups = span_groups(format);
    size_t in_size = kernel_float_size(from);
    for (; spans--; in += SPAN * in_size, out += span_bytes(format)) {
        prefetch(in, SPAN * in_size);
        Floats x[SPAN / LANES];
        Span span;
        for (size_t group = 0; group < groups; group += LANES) {
            Floats *own = x + group / LANES * size;
            FOR_TYPE(from, load_groups, own, in + group * size * in_size, size);
            Fit fit = group_fit(own, format);
            memcpy(span.scales + group, &fit.scale, sizeof fit.scale);
            memcpy(span.offsets + group, &fit.offset, sizeof fit.offset);
        }
        for (size_t group = 0; group < groups; group += LANES) {
            float scales[LANES], offsets[LANES];
            for (size_t lane = 0; lane < LANES; lane++)
                group_round(&span, group + lane, scales + lane, offsets + lane, format);
            Fit fit = {floats_load((const uint8_t *)scales, KERNEL_FP32),
                       floats_load((const uint8_t *)offsets, KERNEL_FP32)};
            group_codes(&span, group, x + group / LANES * size, fit, format);
        }
        for (size_t group = 0; group < groups; group++)
            group_pack(out, &span, group, format);
    }
}

static void encode(uint8_t *out, KernelBlock format, const uint8_t *in, KernelFloat from, size_t spans)
{
    FOR_BLOCK(format, encode_as, out, in, from, spans);
}
