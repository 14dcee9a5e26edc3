#include <errno.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

#include "reshard/options/options.h"

typedef struct {
    Arena *arena;
    const char *list;
    Options options;
    Error error;
} Trial;

static int set_up(void **state)
{
    static Trial trial;
    trial.arena = arena_new();
    *state = &trial;
    return !trial.arena;
}

static int tear_down(void **state)
{
    arena_free(((Trial *)*state)->arena);
    return 0;
}

static void parse_list(void *argument)
{
    Trial *trial = argument;
    trial->options = (Options){0};
    options_parse(trial->arena, &trial->options, trial->list);
    options_finish(&trial->options);
}

static const Options *accepted(Trial *trial, const char *list)
{
    trial->list = list;
    if (!attempt(parse_list, trial, &trial->error))
        fail_msg("%s: %s", list, trial->error.message);
    return &trial->options;
}

static void assert_refused(Trial *trial, const char *list, const char *words)
{
    trial->list = list;
    if (attempt(parse_list, trial, &trial->error))
        fail_msg("%s was accepted", list);
    if (trial->error.code != EINVAL || !strstr(trial->error.message, words))
        fail_msg("%s: %s", list, trial->error.message);
}

static void assert_named(const View *view, const char *expected)
{
    char name[VIEW_NAME_SIZE];
    view_name(view, name);
    assert_string_equal(name, expected);
}

static void view_options_fill_the_view(void **state)
{
    const Options *options =
        accepted(*state, "tp=4,pp=2,vpp=3,ep=5,dp=7,dtype=bf16,as=megatron,dialect=local");
    const View *view = &options->view;
    assert_true(options->has_view);
    assert_true(view->mp == 4 && view->pp == 2 && view->vpp == 3 && view->ep == 5 && view->dp == 7);
    assert_ptr_equal(view->dtype, BFLOAT16);
    assert_string_equal(view->as, "megatron");
    assert_string_equal(view->dialect, "local");
    assert_true(view->drop_optimizer);

    accepted(*state, "quant=int8");
    assert_true(view->bits == 8 && view->groups == 64 && view->extra_grouping && view->drop_optimizer);
    accepted(*state, "stages=0:3:6");
    assert_true(view->pp == 2 && view->stage_bounds == 3 && view->stages[1] == 3 && view->stages[2] == 6);
    accepted(*state, "mp=2,mp=8");
    assert_true(view->mp == 8 && !view->drop_optimizer);
}

static void other_options_make_no_view(void **state)
{
    const Options *options =
        accepted(*state, "family=glm,qkv=interleaved,heads=24,kv_heads=8,vocab=67,vocab_multiple=8,"
                         "unknown=replicate,replicas=mean,cache=all,device=cuda:1,crc=off,io=cached");
    const SourceOptions *source = &options->source;
    assert_false(options->has_view);
    assert_string_equal(source->family, "glm");
    assert_string_equal(source->qkv, "interleaved");
    assert_true(source->heads == 24 && source->kv_heads == 8);
    assert_true(source->vocab == 67 && source->vocab_multiple == 8);
    assert_true(source->replicate_unknown && source->replicas == REPLICAS_MEAN);
    assert_true(options->runtime.cache == CACHE_ALL && options->no_crc && options->io == IO_CACHED);
    assert_string_equal(options->runtime.device, "cuda:1");
    assert_true(options_given(options, "cache") && !options_given(options, "cache_dir"));

    accepted(*state, "rw,,dev,suid,allow_other,nofail,_netdev,x-systemd.requires=data.mount,");
    assert_false(options->has_view);
    assert_int_equal(options->mount.count, 7);
    assert_string_equal(options->mount.items[6], "x-systemd.requires=data.mount");
}

static void sizes_are_powers_of_1024(void **state)
{
    assert_int_equal(accepted(*state, "cache_max=4096")->runtime.cache_max, 4096);
    assert_int_equal(accepted(*state, "cache_max=512M")->runtime.cache_max, 512 << 20);
    assert_int_equal(accepted(*state, "cache_max=40GiB")->runtime.cache_max, UINT64_C(40) << 30);
    assert_int_equal(accepted(*state, "cache_max=1.5t")->runtime.cache_max, UINT64_C(3) << 39);
}

static void paths_mean_what_they_meant_where_typed(void **state)
{
    assert_int_equal(chdir("/usr"), 0);
    assert_int_equal(setenv("HOME", "/home/someone", 1), 0);
    const Options *options = accepted(*state, "save=a\\,b c=d,rules=~/r.json,cache_dir=/x\\\\,mp=2");
    assert_string_equal(options->save, "/usr/a,b c=d");
    assert_string_equal(options->source.rules, "/home/someone/r.json");
    assert_string_equal(options->runtime.cache_dir, "/x\\");
    assert_int_equal(options->view.mp, 2);
}

static void wrong_options_are_refused(void **state)
{
    static const char *const cases[][2] = {
        {"dtpye=fp16", "nearest known one is dtype="},
        {"cachedir=/x", "nearest known one is cache_dir="},
        {"allow-other", "nearest known one is allow_other"},
        {"mp", "needs a value"},
        {"save=", "needs a value"},
        {"mp=0", "1 to 4096"},
        {"mp=4097", "1 to 4096"},
        {"mp=-1", "1 to 4096"},
        {"mp=4x", "1 to 4096"},
        {"mp=18446744073709551620", "1 to 4096"},
        {"dtype=fp8", "fp32|fp16|bf16"},
        {"dtype=fp32|fp16", "fp32|fp16|bf16"},
        {"quant=int8,bits=9", "2 to 8"},
        {"bits=4", "quant=int8"},
        {"quant=row8,extra_grouping=off", "quant=int8"},
        {"as=hf,weights=master,optimizer=keep", "optimizer=keep"},
        {"as=a/b", "letters and digits"},
        {"as=a-b", "letters and digits"},
        {"as=a_name_of_thirty_two_characters_", "at most 31"},
        {"stages=1:3", "0:3:6"},
        {"stages=0:4:3", "0:3:6"},
        {"stages=0:3:", "0:3:6"},
        {"stages=0", "0:3:6"},
        {"pp=3,stages=0:3:6", "names 2 stages"},
        {"pp=200,vpp=2", "more than 256"},
        {"heads=12,kv_heads=5", "does not divide"},
        {"device=gpu", "auto|cpu|cuda"},
        {"device=cuda:N", "a number"},
        {"cache_max=0", "512M"},
        {"cache_max=1e9", "512M"},
        {"cache_max=nan", "512M"},
        {"cache_max=5X", "512M"},
        {"cache_max=99999P", "512M"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_refused(*state, cases[i][0], cases[i][1]);
}

static void lists_and_names_spell_the_same_views(void **state)
{
    static const char *const cases[][3] = {
        /* a list, another name, the one spelling */
        {"tp=8", "mp08", "mp8"},
        {"mp=4,pp=2,dtype=bf16", "mp4-bf16-pp=2", "mp4-pp2-bf16"},
        {"dp=5,ep=4,vpp=3,pp=2,mp=1", "mp1-dp5-ep4-vpp3-pp2", "mp1-pp2-vpp3-ep4-dp5"},
        {"mp=2,quant=int8,bits=8,optimizer=drop", "mp2-int8-groups=64", "mp2-int8"},
        {"mp=2,quant=int8,bits=4,groups=8,extra_grouping=off", "mp2-extra_grouping=off-groups=8-bits=4-int8",
         "mp2-int8-bits=4-groups=8-extra_grouping=off"},
        {"mp=2,quant=row4,dtype=fp32", "mp2-row4-fp32", "mp2-fp32-row4"},
        {"mp=2,optimizer=drop,dtype=fp16", "mp2-optimizer=drop-fp16", "mp2-fp16-optimizer=drop"},
        {"mp=1,dialect=llama3,as=llama", "mp1-dialect=llama3-as=llama", "mp1-as=llama-dialect=llama3"},
        {"mp=1,as=megatron,optimizer=drop", "mp1-optimizer=drop-as=megatron", "mp1-as=megatron"},
        {"mp=1,as=megatron,optimizer=keep", "mp1-as=megatron-optimizer=keep",
         "mp1-optimizer=keep-as=megatron"},
        {"mp=1,stages=0:3:6", "mp1-stages=0:3:6", "mp1-pp2-stages=0:3:6"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_named(&accepted(*state, cases[i][0])->view, cases[i][2]);
        for (size_t j = 1; j < 3; j++) {
            View view;
            assert_true(view_parse(cases[i][j], &view, &(Error){0}));
            assert_named(&view, cases[i][2]);
        }
    }
    assert_named(&accepted(*state, "optimizer=keep")->view, "source");
    assert_named(&accepted(*state, "dtype=bf16")->view, "source-bf16");
}

static void the_longest_view_keeps_its_whole_name(void **state)
{
    Trial *trial = *state;
    Buffer list = {0};
    buffer_printf(trial->arena, &list,
                  "mp=4096,ep=4096,dp=4096,vpp=1,dtype=bf16,quant=int8,bits=2,groups=16777216,"
                  "extra_grouping=off,as=%031d,dialect=%031d,stages=0",
                  1, 2);
    for (int stage = 1; stage <= MAX_STAGES; stage++)
        buffer_printf(trial->arena, &list, ":%d", 999999 - MAX_STAGES + stage);
    char name[VIEW_NAME_SIZE];
    view_name(&accepted(trial, list.items)->view, name);
    assert_string_equal(strrchr(name, ':'), ":999999");

    buffer_printf(trial->arena, &list, ":999999");
    assert_refused(trial, list.items, "at most 256 stages");
}

static void other_names_are_absent_or_wrong(void **state)
{
    (void)state;
    static const char *const absent[] = {"",           "mp",  "mpx",  "mp4x",   "mp4-",
                                         "mp4-backup", "pp2", "bf16", "mp0-old"};
    static const char *const wrong[] = {"mp0",           "mp99999",       "mp4-pp0",
                                        "mp4-mp4",       "mp4-fp16-bf16", "mp4-bits=4",
                                        "mp4-save=here", "mp4-nope=1",    "mp4-as="};
    View view;
    Error error;
    for (size_t i = 0; i < COUNT_OF(absent); i++)
        if (view_parse(absent[i], &view, &error) || error.code != ENOENT)
            fail_msg("%s should be no view's name", absent[i]);
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        if (view_parse(wrong[i], &view, &error) || error.code != EINVAL || !strstr(error.message, wrong[i]))
            fail_msg("%s should be a wrong view's name", wrong[i]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(view_options_fill_the_view),
        cmocka_unit_test(other_options_make_no_view),
        cmocka_unit_test(sizes_are_powers_of_1024),
        cmocka_unit_test(paths_mean_what_they_meant_where_typed),
        cmocka_unit_test(wrong_options_are_refused),
        cmocka_unit_test(lists_and_names_spell_the_same_views),
        cmocka_unit_test(the_longest_view_keeps_its_whole_name),
        cmocka_unit_test(other_names_are_absent_or_wrong),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
