/* The emulated GPU's controls and gauges. There is one card, with ordinal 0. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

typedef struct {
    bool lacks_driver;
    size_t failing_call; /* counting from 1; zero for none */

    atomic_size_t calls; /* those that can fail */
    atomic_size_t launches;
    atomic_size_t bytes_sent;
    atomic_size_t device_bytes;
    atomic_size_t pinned_bytes;
    atomic_size_t streams;
    atomic_bool has_context;
    atomic_bool overlapped; /* whether a thread ever had work on two streams at once */
} Emulator;

extern Emulator emulator;
