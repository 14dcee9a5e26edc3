/* Each fuzz_NAME.c defines fuzz(); seeds.py writes its first inputs to a folder NAME. */
#pragma once

#include "reshard/format/torch.h"

/* May refuse its input, until it calls accepted(). */
void fuzz(Arena *arena, const char *bytes, size_t size);

/* From here on a refusal is a finding, unless it names a limit, or a CRC that only reading could check. */
void accepted(void);
void require(bool condition, const char *what);

/* An empty folder that goes with the arena. */
const char *scratch_folder(Arena *arena);

/* Reads the ends of every storage, then checks that the graph survives being written and read back. */
void check_graph(Arena *arena, Graph graph);
