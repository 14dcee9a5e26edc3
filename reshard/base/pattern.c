#include "reshard/base/pattern.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_DIGITS = 9, MAX_PATTERN = 512, MAX_STEPS = 1 << 22 };

static const char DIGITS[] = "0123456789";

static const char *field_problem(const char *field)
{
    const char *end = field + 1 + strspn(field + 1, "abcdefghijklmnopqrstuvwxyz_");
    if (end > field + 1 && end[0] == ':' && end[1] == '0' && strspn(end + 2, DIGITS) == 1)
        end += 3;
    return end > field + 1 && *end == '}' ? NULL : "a number is written {name} or {name:02}";
}

const char *pattern_problem(const char *pattern)
{
    size_t captures = 0;
    if (strlen(pattern) > MAX_PATTERN)
        return "it is too long";
    for (const char *next = pattern; *next; next++) {
        captures += *next == '*' || *next == '{';
        if (*next == '{') {
            if (field_problem(next))
                return field_problem(next);
            next = strchr(next, '}');
        } else if (*next == '(') {
            next += 1 + strcspn(next + 1, "(){}*");
            if (*next != ')')
                return "choices are plain texts, written (a|b)";
        } else if (strchr(")}|", *next)) {
            return "it has a stray `)`, `}` or `|`";
        }
    }
    return captures > MAX_CAPTURES ? "it has more than 8 wildcards" : NULL;
}

typedef struct {
    Match match;
    size_t steps;
} Matcher;

static bool match_from(Matcher *matcher, const char *pattern, const char *text);

static bool match_capture(Matcher *matcher, Capture capture, const char *rest)
{
    matcher->match.captures[matcher->match.count++] = capture;
    if (match_from(matcher, rest, capture.text + capture.size))
        return true;
    matcher->match.count--;
    return false;
}

static bool match_star(Matcher *matcher, const char *star, const char *text)
{
    bool literal_follows = !strchr("*{(", star[1]);
    for (const char *end = text;; end++) {
        if (literal_follows && !(end = strchr(end, star[1])))
            return false;
        if (match_capture(matcher, (Capture){star, text, (size_t)(end - text)}, star + 1))
            return true;
        if (!*end)
            return false;
    }
}

static bool match_choice(Matcher *matcher, const char *open, const char *text)
{
    const char *close = strchr(open, ')');
    for (const char *choice = open + 1; choice <= close;) {
        size_t size = strcspn(choice, "|)");
        if (!strncmp(choice, text, size) && match_from(matcher, close + 1, text + size))
            return true;
        choice += size + 1;
    }
    return false;
}

static bool match_from(Matcher *matcher, const char *pattern, const char *text)
{
    if (++matcher->steps > MAX_STEPS)
        refuse("matching the name %.200s takes too long; use fewer wildcards", matcher->match.name);
    for (;; pattern++, text++) {
        if (*pattern == '*')
            return match_star(matcher, pattern, text);
        if (*pattern == '(')
            return match_choice(matcher, pattern, text);
        if (*pattern == '{') {
            size_t digits = strspn(text, DIGITS);
            return digits && digits <= MAX_DIGITS &&
                   match_capture(matcher, (Capture){pattern, text, digits}, strchr(pattern, '}') + 1);
        }
        if (*pattern != *text || !*pattern)
            return *pattern == *text;
    }
}

bool pattern_match(const char *pattern, const char *name, Match *match)
{
    Matcher matcher = {.match.name = name};
    bool matched = match_from(&matcher, pattern, name);
    if (matched && match)
        *match = matcher.match;
    return matched;
}

bool pattern_match_any(const Strings *patterns, const char *name, Match *match)
{
    FOR_EACH(pattern, *patterns)
        if (pattern_match(*pattern, name, match))
            return true;
    return false;
}

void pattern_choices(Arena *arena, const char *text, Strings *texts)
{
    const char *open = strchr(text, '(');
    const char *close = open ? strchr(open, ')') : NULL;
    if (!close) {
        PUSH(arena, *texts, text);
        return;
    }
    for (const char *choice = open + 1; choice <= close; choice += strcspn(choice, "|)") + 1)
        PUSH(arena, *texts,
             arena_printf(arena, "%.*s%.*s%s", (int)(open - text), text, (int)strcspn(choice, "|)"), choice,
                          close + 1));
}

/* `field` ends at a NUL, a colon or a brace. */
static const Capture *find_field(const Match *match, const char *field)
{
    size_t size = strcspn(field, ":}");
    for (const Capture *capture = match->captures; capture < match->captures + match->count; capture++)
        if (*capture->field == '{' && strcspn(capture->field + 1, ":}") == size &&
            !strncmp(capture->field + 1, field, size))
            return capture;
    return NULL;
}

static int field_width(const char *field)
{
    const char *end = field + strcspn(field, ":}");
    return *end == ':' ? end[2] - '0' : 1;
}

int64_t match_number(const Match *match, const char *field)
{
    const Capture *capture = find_field(match, field);
    return capture ? strtoll(capture->text, NULL, 10) : -1;
}

void match_add_number(Arena *arena, Match *match, const char *field, int64_t number)
{
    if (match->count == MAX_CAPTURES)
        refuse("a pattern for %s has too many wildcards", match->name);
    const char *text = arena_printf(arena, "%" PRId64, number);
    match->captures[match->count++] = (Capture){field, text, strlen(text)};
}

const char *match_renumber(Arena *arena, const Match *match, const char *field, int64_t number)
{
    const Capture *capture = find_field(match, field);
    if (!capture)
        return match->name;
    return arena_printf(arena, "%.*s%0*" PRId64 "%s", (int)(capture->text - match->name), match->name,
                        field_width(capture->field), number, capture->text + capture->size);
}

const char *pattern_fill(Arena *arena, const char *pattern, const Match *match)
{
    Buffer name = {0};
    size_t star = 0;
    buffer_append(arena, &name, "", 0);
    for (const char *next = pattern; *next; next++) {
        if (*next == '*') {
            while (star < match->count && *match->captures[star].field != '*')
                star++;
            if (star < match->count)
                buffer_append(arena, &name, match->captures[star].text, match->captures[star].size);
            star++;
        } else if (*next == '{') {
            int64_t number = match_number(match, next + 1);
            if (number < 0)
                refuse("the pattern %s needs a number that %s does not have", pattern, match->name);
            buffer_printf(arena, &name, "%0*" PRId64, field_width(next), number);
            next = strchr(next, '}');
        } else if (*next == '(') {
            buffer_append(arena, &name, next + 1, strcspn(next + 1, "|)"));
            next = strchr(next, ')');
        } else {
            buffer_append(arena, &name, next, 1);
        }
    }
    return name.items;
}
