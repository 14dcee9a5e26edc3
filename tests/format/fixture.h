/* What the tests of the formats share. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "reshard/format/object.h"

extern Arena *arena; /* fresh for each test */

int open_arena(void **state);
int close_arena(void **state);
#define TEST(function) cmocka_unit_test_setup_teardown(function, open_arena, close_arena)

Object *json(const char *text);

/* Fails unless `work` refuses with a message that holds `expected`. */
void assert_refuses(void (*work)(void *), const void *argument, const char *expected);

/* Lists `levels` deep, each holding the next twice: 2^levels paths lead to `leaf`. */
Object *doubling(int levels, Object *leaf);
