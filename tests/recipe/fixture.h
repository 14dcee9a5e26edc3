/* What the recipe tests share: a private folder, an arena and a runtime for each test, and seeded data. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "reshard/recipe/read.h"

enum { KIB = 1 << 10, MIB = 1 << 20 };

extern Arena *arena;
extern Runtime *runtime; /* starts with the cache off */
extern Error error;

int fixture_setup(void **state);
int fixture_teardown(void **state);
#define FIXTURE_TEST(test) cmocka_unit_test_setup_teardown(test, fixture_setup, fixture_teardown)

/* Replaces the runtime, as a remount does, and zeroes the counters. The cache folder stays. */
void restart(RuntimeOptions options);

void seed_random(uint64_t seed);
uint64_t random_below(uint64_t bound);

/* Bytes that are small finite numbers in every floating type, at every alignment. */
char *random_bytes(size_t size);

const char *path_of(const char *name);
void write_file(const char *name, const void *bytes, size_t size);
const Recipe *open_file(const char *name);
const Recipe *file_of(const char *name, const void *bytes, size_t size);

uint32_t crc_of(const void *bytes, size_t size);
const Recipe *deflated(const void *bytes, size_t size); /* the stream */

/* Holds nothing, since the arena outlives the runtime; the teardown checks that holds were balanced. */
Readable readable(const Recipe *recipe);

/* Reads as the mount does, a MiB at a time through a sink. */
bool try_read(const Recipe *recipe, uint64_t offset, size_t size, void *out, Error *failure);

void assert_reads(const Recipe *recipe, uint64_t offset, size_t size, const void *expected);
void assert_read_fails(const Recipe *recipe, uint64_t offset, size_t size, int code, const char *words);

/* Runs `work` on `count` threads at once. */
void run_threads(int count, void *(*work)(void *), void *argument);

/* How many holds background work has on recipes. */
int holds_outstanding(void);
