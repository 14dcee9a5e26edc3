#include "reshard/format/diagnose.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "reshard/format/bytes.h"

#define REFUSE_BECAUSE(name, state, format, way_out)             \
    do {                                                         \
        char cause[1024];                                        \
        va_list arguments;                                       \
        va_start(arguments, format);                             \
        vsnprintf(cause, sizeof cause, format, arguments);       \
        va_end(arguments);                                       \
        refuse("%s is %s: %s; %s", name, state, cause, way_out); \
    } while (0)

void refuse_damaged(const char *name, const char *format, ...)
{
    REFUSE_BECAUSE(name, "damaged", format, "copy or download it again");
}

void refuse_cut_off(const char *name, const char *format, ...)
{
    REFUSE_BECAUSE(name, "cut off", format, "wait if it is still being written, or else copy it again");
}

void refuse_over_limit(const char *name, uint64_t limit, const char *things)
{
    refuse("%s holds more than %" PRIu64 " %s, which is the limit; save it again without what is so large",
           name, limit, things);
}

/* A file's first bytes; zeros stand for those it lacks, and one more follows. */
enum { HEAD_SIZE = 512 };

typedef struct {
    char bytes[HEAD_SIZE + 1];
} Head;

static Head head_of(const Recipe *file)
{
    Head head = {0};
    uint64_t size = recipe_size(file);
    recipe_fetch(file, 0, size < HEAD_SIZE ? size : HEAD_SIZE, head.bytes);
    return head;
}

Format format_of(const Recipe *file)
{
    static const char legacy_magic[] = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"; /* as pickled */
    Head head = head_of(file);
    if (head.bytes[0] == '\x80' && memmem(head.bytes, 32, legacy_magic, strlen(legacy_magic)))
        return FORMAT_LEGACY;
    if (!memcmp(head.bytes, "PK\3\4", 4) && head.bytes[8] != '{')
        return FORMAT_ZIP;
    const char *json = head.bytes + 8;
    bool plausible = little_endian(head.bytes, 8) <= UINT32_MAX && json[strspn(json, " \t\r\n")] == '{';
    if (plausible)
        return FORMAT_SAFETENSORS;
    return head.bytes[0] == '\x80' && head.bytes[1] >= 2 && head.bytes[1] <= 5 ? FORMAT_PICKLE
                                                                               : FORMAT_UNKNOWN;
}

static const char PACKED[] = "it is compressed or packed; unpack it first";
static const char WEB_PAGE[] = "it is a web page that was saved in its place; download it again";
static const char ANNEXED[] = "it is a git-annex pointer; fetch the content with `git annex get`";
static const char OLD_TAR[] =
    "it is in the tar format of the first PyTorch releases; load it with torch.load "
    "and save it again";

/* The first that matches explains the file. */
static const struct {
    const char *start;
    const char *explanation;
} SIGNATURES[] = {
    {"version https://git-lfs", "it is a Git LFS pointer; fetch the content with `git lfs pull`"},
    {"/annex/objects/", ANNEXED},
    {"<!doctype", WEB_PAGE},
    {"<html", WEB_PAGE},
    {"<head", WEB_PAGE},
    {"<?xml", WEB_PAGE},
    {"\x1f\x8b", PACKED},
    {"\x28\xb5\x2f\xfd", PACKED},
    {"\xfd\x37zXZ", PACKED},
    {"BZh", PACKED},
    {"7z\xbc\xaf", PACKED},
    {"GGUF", "it is a GGUF file; use the checkpoint that it was converted from"},
};

static bool is_tar(const Head *head)
{
    return !memcmp(head->bytes + 257, "ustar", strlen("ustar"));
}

static const char *explain(const Head *head)
{
    static const Head zeros;
    if (!memcmp(head, &zeros, sizeof zeros))
        return "it starts with nothing but zeros, like a placeholder for data that never arrived; copy or "
               "download it again";
    if (is_tar(head)) {
        bool is_torch = !strcmp(head->bytes, "sys_info") || !strcmp(head->bytes, "storages") ||
                        !strcmp(head->bytes, "././@PaxHeader");
        return is_torch ? OLD_TAR : PACKED;
    }
    if (strstr(head->bytes, ".git/annex/objects/"))
        return ANNEXED;
    const char *text = head->bytes + strspn(head->bytes, "\xef\xbb\xbf \t\r\n");
    for (size_t i = 0; i < COUNT_OF(SIGNATURES); i++)
        if (!strncasecmp(text, SIGNATURES[i].start, strlen(SIGNATURES[i].start)))
            return SIGNATURES[i].explanation;
    return "its first bytes match no known format; check that it is the right file, or copy it again";
}

void refuse_foreign(const Recipe *file, const char *name, const char *expected)
{
    if (!recipe_size(file))
        refuse("%s is empty, like a placeholder for data that never arrived; copy or download it again",
               name);
    Head head = head_of(file);
    Format format = format_of(file);
    const char *explanation = explain(&head);
    if (format == FORMAT_SAFETENSORS)
        explanation = "it is in the safetensors format; rename it to end in .safetensors";
    else if (format == FORMAT_PICKLE)
        explanation = "it is a plain pickle; load it in Python and save it with torch.save";
    else if (format != FORMAT_UNKNOWN)
        explanation = "it was written by torch.save; rename it to end in .pt or .bin";
    refuse("%s is not a %s file: %s", name, expected, explanation);
}
