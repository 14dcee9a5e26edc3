#include "reshard/cache/hash.h"

#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <string.h>

Hash hash_begin(void)
{
    /* The library's exit handler would free its tables under a thread that is still hashing. */
    bool ready = OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, NULL);
    EVP_MD_CTX *state = ready ? EVP_MD_CTX_new() : NULL;
    return (Hash){state, !state || !EVP_DigestInit_ex(state, EVP_sha256(), NULL)};
}

void hash_add(Hash *hash, const void *bytes, size_t size)
{
    hash->failed = hash->failed || !EVP_DigestUpdate(hash->state, bytes, size);
}

void hash_number(Hash *hash, uint64_t number)
{
    hash_add(hash, &number, sizeof number);
}

void hash_text(Hash *hash, const char *text)
{
    hash_add(hash, text, strlen(text) + 1);
}

bool hash_end(Hash *hash, Key *key)
{
    bool ok = !hash->failed && EVP_DigestFinal_ex(hash->state, key->bytes, NULL);
    EVP_MD_CTX_free(hash->state);
    return ok;
}
