#include "kernels/cpu/loops.h"

#ifdef __x86_64__
#include <cpuid.h>

/* Older compilers' __builtin_cpu_supports does not know F16C. */
static bool has_f16c(void)
{
    unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}
#endif

const Loops *loops_best(void)
{
#if defined(__x86_64__)
    return __builtin_cpu_supports("avx2") && has_f16c() ? &avx2_loops : &scalar_loops;
#elif defined(__aarch64__)
    return &neon_loops;
#else
    return &scalar_loops;
#endif
}
