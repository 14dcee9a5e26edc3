/* Choosing the scale and the codes of a group in GGUF's blocks, for LANES groups at once: x[i] holds weight i
 * of each. Include it after one_lane.h, or after a vector back end's form of those operations.
 *
 * Every sum runs first to last and nothing is fused, so the values equal llama-quantize's. */
#pragma once

#include "kernels/block.h"

typedef struct {
    Floats scale;
    Floats offset;
} Fit;

ELEMENT Floats floats_abs(Floats values)
{
    return floats_of_bits(floats_bits(values) & (uint32_t)FP32_MAGNITUDE);
}

ELEMENT Floats floats_round_within(Floats values, float least, float most)
{
    return floats_clamp(values, least, most) + ROUNDER - ROUNDER;
}

/* The first weight of the largest magnitude. */
ELEMENT Floats group_peak(const Floats *x, size_t count)
{
    Floats peak = floats_all(0);
    UNROLL
    for (size_t i = 0; i < count; i++)
        peak = floats_select(floats_abs(x[i]) > floats_abs(peak), x[i], peak);
    return peak;
}

ELEMENT void group_range(const Floats *x, Floats *least, Floats *most)
{
    *least = *most = x[0];
    UNROLL
    for (size_t i = 1; i < 32; i++) {
        *least = floats_select(x[i] < *least, x[i], *least);
        *most = floats_select(x[i] > *most, x[i], *most);
    }
}

/* ---- Q4_K and Q5_K ---- */

/* A group, and how much the error of each of its weights counts. */
typedef struct {
    const Floats *x;
    Floats importance[32];
    Floats codes[32]; /* of the latest try */
    Floats total;     /* of the importance */
    Floats total_x;   /* of that times x */
} Weighted;

ELEMENT void weigh(Weighted *group)
{
    Floats squares = floats_all(0);
    UNROLL
    for (size_t i = 0; i < 32; i++)
        squares += group->x[i] * group->x[i];
    Floats rms = floats_sqrt(squares / 32.0F);
    group->total = group->total_x = floats_all(0);
    UNROLL
    for (size_t i = 0; i < 32; i++) {
        group->importance[i] = rms + floats_abs(group->x[i]);
        group->total += group->importance[i];
        group->total_x += group->importance[i] * group->x[i];
    }
}

/* Takes the codes of `steps` steps a unit above `base`. Returns the least-squares line through the weights,
 * with an offset of at most zero, and whether there is one. */
ELEMENT Mask try_codes(Weighted *group, Floats base, Floats steps, float top, Fit *line)
{
    Floats sum_q = floats_all(0), sum_qq = floats_all(0), sum_qx = floats_all(0);
    UNROLL
    for (size_t i = 0; i < 32; i++) {
        Floats q = group->codes[i] = floats_round_within(steps * (group->x[i] - base), 0, top);
        Floats weighted = group->importance[i] * q;
        sum_q += weighted;
        sum_qq += weighted * q;
        sum_qx += weighted * group->x[i];
    }
    Floats determinant = group->total * sum_qq - sum_q * sum_q;
    Floats scale = (group->total * sum_qx - group->total_x * sum_q) / determinant;
    Floats offset = (sum_qq * group->total_x - sum_q * sum_qx) / determinant;
    line->scale = floats_select(offset > 0.0F, sum_qx / sum_qq, scale);
    line->offset = floats_select(offset > 0.0F, floats_all(0), offset);
    return determinant > 0.0F;
}

ELEMENT Floats error_of(const Weighted *group, Fit fit)
{
    Floats error = floats_all(0);
    UNROLL
    for (size_t i = 0; i < 32; i++) {
        Floats miss = fit.scale * group->codes[i] + fit.offset - group->x[i];
        error += group->importance[i] * (miss * miss);
    }
    return error;
}

/* Spreads the range over `top` codes; then tries top - below, and on in tenths. */
ELEMENT Fit search_with_offset(const Floats *x, float top, float below, int tries)
{
    Weighted group;
    group.x = x;
    weigh(&group);
    Fit best, line;
    Floats most;
    group_range(x, &best.offset, &most);
    best.offset = floats_select(best.offset > 0.0F, floats_all(0), best.offset);
    Floats steps = top / (most - best.offset);
    best.scale = 1.0F / steps;
    try_codes(&group, best.offset, steps, top, &line);
    Floats least_error = error_of(&group, best);
    for (int tenths = 0; tenths < tries; tenths++) {
        steps = (0.1F * (float)tenths - below + top) / (most - best.offset);
        Mask has_line = try_codes(&group, best.offset, steps, top, &line);
        Floats error = error_of(&group, line);
        Mask is_better = has_line & (error < least_error);
        least_error = floats_select(is_better, error, least_error);
        best.scale = floats_select(is_better, line.scale, best.scale);
        best.offset = floats_select(is_better, line.offset, best.offset);
    }
    return best;
}

/* ---- Q6_K ---- */

/* The sums of a least-squares fit through zero, in which each weight counts by its square. */
ELEMENT void try_signed_codes(const Floats *x, Floats steps, Floats *sum_qx, Floats *sum_qq)
{
    *sum_qx = *sum_qq = floats_all(0);
    UNROLL
    for (size_t i = 0; i < 16; i++) {
        Floats q = floats_round_within(steps * x[i], -32, 31);
        Floats importance = x[i] * x[i];
        *sum_qx += importance * x[i] * q;
        *sum_qq += importance * q * q;
    }
}

/* Gives the peak the code -32, and then tries -31.1 to -32.9 in tenths. */
ELEMENT Floats search_signed(const Floats *x)
{
    Floats peak = group_peak(x, 16);
    Floats sum_qx, sum_qq;
    try_signed_codes(x, -32.0F / peak, &sum_qx, &sum_qq);
    Floats scale = floats_select(sum_qq > 0.0F, sum_qx / sum_qq, floats_all(0));
    Floats gain = scale * sum_qx;
    for (int tenths = -9; tenths <= 9; tenths += tenths == -1 ? 2 : 1) {
        try_signed_codes(x, -(32.0F + 0.1F * (float)tenths) / peak, &sum_qx, &sum_qq);
        Mask is_better = (sum_qq > 0.0F) & (sum_qx * sum_qx > gain * sum_qq);
        scale = floats_select(is_better, sum_qx / sum_qq, scale);
        gain = floats_select(is_better, scale * sum_qx, gain);
    }
    return floats_select(floats_abs(peak) < NEGLIGIBLE, floats_all(0), scale);
}

/* ---- The steps ---- */

/* The scale is infinite if a weight is no number, or too large for fp16. */
ELEMENT Fit group_fit(const Floats *x, KernelBlock format)
{
    Words largest = floats_bits(floats_all(0));
    UNROLL
    for (size_t i = 0; i < group_size(format); i++)
        largest = words_max(largest, floats_bits(floats_abs(x[i])));

    Fit fit = {floats_all(0), floats_all(0)};
    if (format == KERNEL_Q8_0) {
        fit.scale = floats_of_bits(largest) / 127.0F;
    } else if (format == KERNEL_Q4_0 || format == KERNEL_Q5_0) {
        fit.scale = group_peak(x, 32) / (format == KERNEL_Q4_0 ? -8.0F : -16.0F);
    } else if (format == KERNEL_Q5_1) {
        group_range(x, &fit.offset, &fit.scale);
        fit.scale = (fit.scale - fit.offset) / 31.0F;
    } else if (format == KERNEL_Q6_K) {
        fit.scale = search_signed(x);
    } else {
        fit =
            format == KERNEL_Q4_K ? search_with_offset(x, 15, 1.0F, 21) : search_with_offset(x, 31, 0.5F, 16);
    }
    Mask is_sound = floats_of_bits(largest) <= 65504.0F;
    fit.scale = floats_select(is_sound, fit.scale, floats_all(fp32_value(FP32_INFINITY)));
    fit.offset = floats_select(is_sound, fit.offset, floats_all(0));
    return fit;
}

/* In the low byte. The K-quants divide and round to even; the others multiply and round as described. */
ELEMENT Words weight_code(Floats x, Fit fit, Floats reciprocal, KernelBlock format)
{
    if (format == KERNEL_Q6_K)
        return floats_bits(floats_clamp(x / fit.scale, -32, 31) + (ROUNDER + 32.0F));
    if (block_is_searched(format))
        return floats_bits(floats_clamp((x - fit.offset) / fit.scale, 0, format == KERNEL_Q4_K ? 15 : 31) +
                           ROUNDER);
    if (format ==
        KERNEL_Q8_0) { /* ties away from zero: add the float just below a half, with the sign of x */
        Floats scaled = floats_clamp(x * reciprocal, -127, 127);
        Words sign = floats_bits(scaled) & ~(uint32_t)FP32_MAGNITUDE;
        return floats_truncate(scaled + floats_of_bits(sign | fp32_bits(0x1.fffffep-2F)));
    }
    if (format == KERNEL_Q5_1) /* ties up, here and below */
        return floats_truncate(floats_clamp((x - fit.offset) * reciprocal + 0.5F, 0, 31));
    float middle = format == KERNEL_Q4_0 ? 8 : 16;
    return floats_truncate(floats_clamp(x * reciprocal + (middle + 0.5F), 0, 2 * middle - 1));
}

/* Stores the codes of the groups from `group` on. `fit` is what group_round() gave for them. */
ELEMENT void group_codes(Span *span, size_t group, const Floats *x, Fit fit, KernelBlock format)
{
    Floats reciprocal = floats_select(fit.scale != 0.0F, 1.0F / fit.scale, floats_all(0));
    UNROLL
    for (size_t word = 0; word < group_size(format) / 4; word++) {
        Words codes = floats_bits(floats_all(0));
        UNROLL
        for (size_t i = 0; i < 4; i++)
            codes |= (weight_code(x[4 * word + i], fit, reciprocal, format) & 0xff) << (uint32_t)(8 * i);
        words_store(&span->codes[word * span_groups(format) + group], codes);
    }
}
