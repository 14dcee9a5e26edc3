/* The kernels' arithmetic restated in doubles and libm, sharing no code with them. A double holds the sum,
 * product or quotient of two floats closely enough that rounding it again gives the float's own result. */
#pragma once

#include "kernels/kernels.h"

/* The nearest value of the type. */
double reference_round(double value, KernelFloat type);

double reference_load(const uint8_t *array, size_t index, KernelFloat type);

/* Rounds, and stores any NaN as the canonical one. */
void reference_store(uint8_t *array, size_t index, double value, KernelFloat type);

/* The scale that is stored beside the codes; a weight's code, in the low bits; and what a code stands for. */
double reference_scale(KernelQuant quant, double absmax);
unsigned reference_code(KernelQuant quant, double absmax, double weight);
double reference_value(unsigned field, KernelCode code);
