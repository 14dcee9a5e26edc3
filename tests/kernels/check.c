/* check BACK_END ROUNDS: runs the properties on scalar, avx2, neon or cuda[:N]. */
#include "kernels/device.h"
#include "tests/kernels/properties.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { EXIT_SKIPPED = 77 };

enum { LONG_RUN = 10 }; /* rounds */

/* A round is many small cases, which find edges, some of a few tiles or spans, and a large one. */
static bool run_rounds(KernelDevice *device, uint64_t rounds)
{
    bool held = properties_hold_at_edges(device) && (rounds < LONG_RUN || properties_hold_at_size(device));
    for (uint64_t seed = 0; held && seed < rounds * 250; seed++) {
        if (seed % 250 == 0)
            held = properties_hold(device, seed, 550000, 700000);
        else if (seed % 25 == 0)
            held = properties_hold(device, seed, 9000, 70000);
        else
            held = properties_hold(device, seed, 0, 3000);
    }
    return held;
}

int main(int argc, char **argv)
{
    if (argc != 3) {
        fprintf(stderr, "usage: %s scalar|avx2|neon|cuda[:N] ROUNDS\n", argv[0]);
        return 2;
    }
    const char *name = argv[1];
    bool is_scalar = strcmp(name, scalar_loops.name) == 0;
    bool is_cpu = is_scalar || strcmp(name, loops_best()->name) == 0;
    KernelDevice *device = kernel_device_open(is_cpu ? "cpu" : name, NULL, NULL);
    if (!device || !kernel_device_probe(device)) {
        printf("%s: skipped: %s\n", name, device ? kernel_device_error(device) : "not on this processor");
        kernel_device_close(device);
        return EXIT_SKIPPED;
    }
    if (is_scalar)
        device_set_loops(device, &scalar_loops);
    bool held = run_rounds(device, strtoull(argv[2], NULL, 10));
    kernel_device_close(device);
    printf("%s: %s\n", name, held ? "every kernel equals the reference" : "FAILED");
    return held ? EXIT_SUCCESS : EXIT_FAILURE;
}
