/* The scalars of YAML 1.1:
 *
 *     bool    yes, No, ON, off, true, False
 *     null    ~, null, or nothing
 *     int     1_000   0x3e8   01750   0b11   16:40 (in base 60)
 *     float   1_000.5   .5   1.0e+3   16:40.5   -.inf   .nan
 */
#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <strings.h>

#include "reshard/format/text/yaml.h"
#include "reshard/format/words.h"

static const char DIGITS[] = "0123456789";
static const char GROUPED_DIGITS[] = "0123456789_";

static const char *skip_sign(const char *text)
{
    return text + (*text == '-' || *text == '+');
}

/* Each of these adds to `value`, and returns the rest of the text. */
static const char *read_digits(const char *text, int base, long double *value)
{
    for (; *text == '_' || isxdigit((uint8_t)*text); text++) {
        if (*text == '_')
            continue;
        int digit = isdigit((uint8_t)*text) ? *text - '0' : tolower((uint8_t)*text) - 'a' + 10;
        if (digit >= base)
            break;
        *value = *value * base + digit;
    }
    return text;
}

static const char *read_base_60(const char *text, long double *value)
{
    while (*text == ':') {
        size_t digits = strspn(text + 1, DIGITS);
        long place = digits == 1 || digits == 2 ? strtol(text + 1, NULL, 10) : -1;
        if (place < 0 || place >= 60)
            break;
        *value = *value * 60 + place;
        text += 1 + digits;
    }
    return text;
}

static Object *read_integer(Arena *arena, const char *text)
{
    const char *rest = skip_sign(text);
    long double value = 0;
    if (!isdigit((uint8_t)*rest))
        return NULL;
    if (*rest != '0')
        rest = read_base_60(read_digits(rest, 10, &value), &value);
    else if ((rest[1] == 'x' || rest[1] == 'b') && rest[2])
        rest = read_digits(rest + 2, rest[1] == 'x' ? 16 : 2, &value);
    else
        rest = read_digits(rest, 8, &value);
    if (*rest)
        return NULL;
    value = *text == '-' ? -value : value;
    return fabsl(value) < 0x1p63L ? object_int(arena, (int64_t)value) : object_float(arena, (double)value);
}

static double decimal_value(Arena *arena, const char *text)
{
    char *digits = arena_strdup(arena, text);
    char *end = digits;
    for (; *text; text++)
        if (*text != '_')
            *end++ = *text;
    *end = '\0';
    return strtod(digits, NULL);
}

static const char *skip_exponent(const char *text)
{
    if (*text != 'e' && *text != 'E')
        return text;
    const char *digits = skip_sign(text + 1);
    return isdigit((uint8_t)*digits) ? digits + strspn(digits, DIGITS) : text;
}

/* Without a tag, digits alone are no float, and neither is -.5. */
static Object *read_float(Arena *arena, const char *text, bool is_tagged)
{
    const char *number = skip_sign(text);
    double sign = *text == '-' ? -1 : 1;
    if (is_among(number, " .inf .Inf .INF "))
        return object_float(arena, sign * (double)INFINITY);
    if (is_among(text, " .nan .NaN .NAN "))
        return object_float(arena, (double)NAN);
    if (!isdigit((uint8_t)number[*number == '.' && (is_tagged || number == text)]))
        return NULL;

    long double whole = 0;
    const char *colon = read_digits(number, 10, &whole);
    const char *point = read_base_60(colon, &whole);
    const char *rest = *point == '.' ? point + 1 + strspn(point + 1, GROUPED_DIGITS) : point;
    if (point == colon)
        rest = skip_exponent(rest);
    if (*rest || (rest == point && !is_tagged))
        return NULL;
    return object_float(arena, sign * (point == colon ? decimal_value(arena, number)
                                                      : (double)whole + decimal_value(arena, point)));
}

Object *yaml_plain_scalar(Arena *arena, const char *text)
{
    if (!*text || is_among(text, " ~ null Null NULL "))
        return object_none(arena);
    if (is_among(text, " yes Yes YES true True TRUE on On ON "))
        return object_bool(arena, true);
    if (is_among(text, " no No NO false False FALSE off Off OFF "))
        return object_bool(arena, false);
    Object *number = read_integer(arena, text);
    number = number ? number : read_float(arena, text, false);
    return number ? number : object_string(arena, text);
}

static Object *read_bool(Arena *arena, const char *text)
{
    static const char *const words[] = {"no", "yes", "false", "true", "off", "on"};
    for (size_t i = 0; i < COUNT_OF(words); i++)
        if (!strcasecmp(text, words[i]))
            return object_bool(arena, i % 2);
    return NULL;
}

Object *yaml_typed_scalar(Arena *arena, const char *text, const char *type)
{
    if (is_among(type, " null python/none "))
        return object_none(arena);
    if (is_among(type, " bool python/bool "))
        return read_bool(arena, text);
    if (is_among(type, " int python/int python/long "))
        return read_integer(arena, text);
    if (is_among(type, " float python/float "))
        return read_float(arena, text, true);
    return object_string(arena, text);
}
