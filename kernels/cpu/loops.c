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
    bool has_all = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
    return has_all ? &avx2_loops : &scalar_loops;
#elif defined(__aarch64__)
    return &neon_loops;
#else
    return &scalar_loops;
#endif
}
