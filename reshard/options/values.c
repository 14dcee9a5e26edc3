#include "reshard/options/values.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { MAX_BOUND = 999999, MAX_DEVICE = 1023 };

_Noreturn static void expected(const Value *value, const char *what)
{
    refuse_option("%s=%.200s is not valid; expected %s", value->key, value->text, what);
}

/* Moves `*text` past its leading digits. Returns -1 if there are none, or too many. */
static int64_t take_digits(const char **text)
{
    size_t count = strspn(*text, "0123456789");
    int64_t number = count && count <= 18 ? strtoll(*text, NULL, 10) : -1;
    *text += count;
    return number;
}

int value_number(const Value *value, int least, int most)
{
    const char *rest = value->text;
    int64_t number = take_digits(&rest);
    if (*rest || number < least || number > most)
        expected(value, arena_printf(value->arena, "a number from %d to %d", least, most));
    return (int)number;
}

/* The bytes in one "K", "MiB" or "gb"; 0 for any other text. */
static double unit_size(const char *unit)
{
    static const char *const spellings[][3] = {{"", "B", "B"},     {"K", "KB", "KiB"}, {"M", "MB", "MiB"},
                                               {"G", "GB", "GiB"}, {"T", "TB", "TiB"}, {"P", "PB", "PiB"}};
    for (size_t power = 0; power < COUNT_OF(spellings); power++)
        for (size_t i = 0; i < COUNT_OF(spellings[0]); i++)
            if (!strcasecmp(unit, spellings[power][i]))
                return (double)(1ULL << 10 * power);
    return 0;
}

uint64_t value_size(const Value *value)
{
    char *unit;
    double number = strtod(value->text, &unit);
    bool plain = unit == value->text + strspn(value->text, "0123456789.");
    double bytes = number * unit_size(unit);
    if (!plain || bytes < 1 || bytes > 0x1p62)
        expected(value, "a size above zero, such as 512M or 40G");
    return (uint64_t)bytes;
}

int value_choice(const Value *value, const char *choices)
{
    const char *choice = choices;
    for (int position = 0; *choice; position++) {
        size_t length = strcspn(choice, "|");
        if (length == strlen(value->text) && !memcmp(choice, value->text, length))
            return position;
        choice += length + (choice[length] == '|');
    }
    expected(value, choices);
}

const char *value_among(const Value *value, const char *choices)
{
    value_choice(value, choices);
    return value->text;
}

bool value_is_on(const Value *value)
{
    return value_choice(value, "on|off") == 0;
}

const DType *value_dtype(const Value *value)
{
    const DType *types[] = {FLOAT32, FLOAT16, BFLOAT16};
    return types[value_choice(value, "fp32|fp16|bf16|float32|float16|bfloat16") % COUNT_OF(types)];
}

const char *value_device(const Value *value)
{
    static const char numbered[] = "cuda:";
    if (strncmp(value->text, numbered, strlen(numbered)) != 0)
        return value_among(value, "auto|cpu|cuda|cuda:N");
    value_number(&(Value){value->arena, "device=cuda:N with N", value->text + strlen(numbered)}, 0,
                 MAX_DEVICE);
    return value->text;
}

void value_word(const Value *value, char *out, size_t size)
{
    size_t length = strspn(value->text, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.");
    if (value->text[length] || length >= size)
        expected(value, arena_printf(value->arena, "a name of at most %zu letters and digits", size - 1));
    memcpy(out, value->text, length + 1);
}

void value_names(const Value *value, Strings *names)
{
    for (char *rest = arena_strdup(value->arena, value->text); rest;) {
        const char *name = strsep(&rest, ":");
        if (!*name)
            expected(value, "names between colons");
        PUSH(value->arena, *names, name);
    }
}

const char *value_path(const Value *value)
{
    if (value->text[0] == '/')
        return value->text;
    /* A shell does not expand a tilde in the middle of an argument. */
    const char *home = getenv("HOME");
    if (!strncmp(value->text, "~/", 2) && home && home[0] == '/')
        return arena_printf(value->arena, "%s%s", home, value->text + 1);
    char here[PATH_MAX];
    if (!getcwd(here, sizeof here))
        refuse_errno("%s=%s is relative, and the working folder cannot be found", value->key, value->text);
    return arena_printf(value->arena, "%s/%s", strcmp(here, "/") ? here : "", value->text);
}

int value_bounds(const Value *value, int *bounds, int most)
{
    memset(bounds, 0, (size_t)most * sizeof *bounds);
    int count = 0;
    for (const char *rest = value->text; count < most; rest++) {
        int64_t bound = take_digits(&rest);
        if (count ? bound < bounds[count - 1] || bound > MAX_BOUND : bound != 0)
            break;
        bounds[count++] = (int)bound;
        if (!*rest && bound > 0)
            return count;
        if (*rest != ':')
            break;
    }
    expected(value, arena_printf(value->arena,
                                 "the first layer of each of at most %d stages, then the count, as in 0:3:6",
                                 most - 1));
}
