/* The patterns and expressions of rules files. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "reshard/base/pattern.h"
#include "reshard/rules/catalog.h"

static Arena *arena;

static int setup(void **state)
{
    (void)state;
    arena = arena_new();
    return arena == NULL;
}

static int teardown(void **state)
{
    (void)state;
    arena_free(arena);
    return 0;
}

static void patterns_match_whole_names(void **state)
{
    (void)state;
    assert_true(pattern_match("*.dense.(weight|bias)", "layers.0.dense.bias", NULL));
    assert_false(pattern_match("*.dense.(weight|bias)", "layers.0.dense.weight_scale", NULL));
    assert_true(pattern_match("(model.|)norm", "norm", NULL));
    assert_true(pattern_match("*a*ab", "aaab", NULL));
    assert_false(pattern_match("layers.{n}.w", "layers.x.w", NULL));
    assert_false(pattern_match("layers.{n}.w", "layers..w", NULL));
    assert_non_null(pattern_problem("layers.{n.w"));
    assert_non_null(pattern_problem("(a|b*)"));
}

static void captures_can_be_renumbered_and_reused(void **state)
{
    (void)state;
    Match match;
    assert_true(pattern_match("*_rank_{rank:02}_{part}.*", "best_rank_07_3.pt", &match));
    assert_int_equal(match_number(&match, "rank"), 7);
    assert_int_equal(match_number(&match, "ran"), -1);
    assert_string_equal(match_renumber(arena, &match, "rank", 4), "best_rank_04_3.pt");
    assert_string_equal(match_renumber(arena, &match, "rank", 123), "best_rank_123_3.pt");
    assert_string_equal(pattern_fill(arena, "{part:03}/*(-|+){rank}.*", &match), "003/best-7.pt");
}

typedef struct {
    const char *rules;
    const char *value;
} Trial;

static void evaluate_x(void *argument)
{
    Trial *trial = argument;
    const Catalog *catalog = catalog_parse(arena, "my.json", trial->rules, strlen(trial->rules), NULL);
    Evidence evidence = {0};
    PUSH(arena, evidence.tensors,
         (NamedTensor){"layers.0.w", logical_zeros(arena, FLOAT16, &(Shape){2, {8, 2}})});
    PUSH(arena, evidence.tensors,
         (NamedTensor){"layers.11.w", logical_zeros(arena, FLOAT16, &(Shape){2, {8, 2}})});
    Facts facts = {.arena = arena, .definitions = &catalog->own->facts, .evidence = &evidence};
    facts_give_count(&facts, "mp", 4);
    trial->value = value_text(arena, facts_get(&facts, "x"));
}

/* The value of the expression, or why it was refused. */
static const char *outcome(const char *expression)
{
    Trial trial = {arena_printf(arena, "{\"family\": \"mine\",\n\"facts\": {\"x\": \"%s\"}}", expression),
                   NULL};
    Error error;
    return attempt(evaluate_x, &trial, &error) ? trial.value : arena_strdup(arena, error.message);
}

static void expressions_have_these_values(void **state)
{
    (void)state;
    const char *const cases[][2] = {
        {"1 + 2 * 3 - -4", "11"},
        {"10 - 3 - 2", "5"},
        {"7 / 2", "3.5"},
        {"7 // 2 + 7 % 2", "4"},
        {"1 / 0", "unknown"},
        {"9223372036854775807 + 1", "unknown"},
        {"heads * 2", "unknown"},
        {"heads ?? mp", "4"},
        {"heads ?? 1 == 1", "true"},
        {"heads == null && !(heads > 0)", "true"},
        {"mp == 1 ? 'one' : mp == 4.0 ? 'four' : 'other'", "four"},
        {"'mp' + mp", "mp4"},
        {"round_up(67, 8 * mp)", "96"},
        {"size('*.w', 0) * count('layers.*') + highest('layers.{n}.*')", "27"},
        {"has('*.b') ? 1 : dtype('*.w')", "float16"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_string_equal(outcome(cases[i][0]), cases[i][1]);
}

static void mistakes_are_reported_with_their_place(void **state)
{
    (void)state;
    const char *const cases[][2] = {
        {"1 +", "my.json:2: expected a value"},
        {"(1", "my.json:2: expected `)` at character 3"},
        {"1 2", "my.json:2: expected an operator"},
        {"haeds", "my.json:2: there is no fact `haeds`"},
        {"sizes('w', 0)", "my.json:2: there is no function sizes()"},
        {"size('w')", "my.json:2: size() is written like"},
        {"has('(w')", "my.json:2: '(w' is not a pattern"},
        {"x + 1", "the fact `x` in terms of itself"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        if (!strstr(outcome(cases[i][0]), cases[i][1]))
            fail_msg("%s gave: %s", cases[i][0], outcome(cases[i][0]));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(patterns_match_whole_names),
        cmocka_unit_test(captures_can_be_renumbered_and_reused),
        cmocka_unit_test(expressions_have_these_values),
        cmocka_unit_test(mistakes_are_reported_with_their_place),
    };
    return cmocka_run_group_tests(tests, setup, teardown);
}
