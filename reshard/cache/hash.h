/* SHA-256, from which all cache keys are made. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint8_t bytes[32];
} Key;

/* A failure at any step, which takes a shortage of memory, is reported by hash_end(). */
typedef struct {
    struct evp_md_ctx_st *state;
    bool failed;
} Hash;

Hash hash_begin(void);
void hash_add(Hash *hash, const void *bytes, size_t size);
void hash_number(Hash *hash, uint64_t number);
void hash_text(Hash *hash, const char *text); /* with its NUL */

/* Must follow every hash_begin(). */
bool hash_end(Hash *hash, Key *key);
