#include "reshard/options/options.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <string.h>
#include <sys/param.h>

#include "reshard/base/spelling.h"
#include "reshard/options/keys.h"
#include "reshard/options/values.h"

/* What mount(8), fstab and systemd may pass to any file system, as shell patterns. */
static const char *const ordinary[] = {
    "ro",          "rw",         "dev",         "nodev",    "suid",         "nosuid",
    "exec",        "noexec",     "atime",       "noatime",  "diratime",     "nodiratime",
    "relatime",    "norelatime", "strictatime", "lazytime", "nolazytime",   "nostrictatime",
    "sync",        "async",      "dirsync",     "defaults", "auto",         "noauto",
    "user",        "users",      "nouser",      "owner",    "group",        "nofail",
    "_netdev",     "user=*",     "comment=*",   "[xX]-*",   "context=*",    "fscontext=*",
    "allow_other", "allow_root", "nonempty",    "silent",   "auto_unmount", "default_permissions",
};

static bool is_ordinary(const char *option)
{
    for (size_t i = 0; i < COUNT_OF(ordinary); i++)
        if (!fnmatch(ordinary[i], option, 0))
            return true;
    return false;
}

_Noreturn static void refuse_unknown(const char *name, bool has_value)
{
    OptionKey key = 0;
    for (OptionKey other = 1; other < NO_KEY; other++)
        if (edit_distance(name, key_names[other]) < edit_distance(name, key_names[key]))
            key = other;
    const char *nearest = key_names[key];
    for (size_t i = 0; i < COUNT_OF(ordinary) && !has_value; i++)
        if (!strchr(ordinary[i], '*') && edit_distance(name, ordinary[i]) < edit_distance(name, nearest))
            nearest = ordinary[i];
    refuse_option("unknown option %.200s%s; the nearest known one is %s%s", name, has_value ? "=" : "",
                  nearest, nearest == key_names[key] ? "=" : "");
}

static void add_option(Arena *arena, Options *options, char *option)
{
    if (is_ordinary(option)) {
        PUSH(arena, options->mount, option);
        return;
    }
    char *text = option;
    const char *name = strsep(&text, "=");
    OptionKey key = key_named(name);
    if (key == NO_KEY)
        refuse_unknown(name, text != NULL);
    key_set(arena, options, key, text ? text : "");
}

void options_parse(Arena *arena, Options *options, const char *list)
{
    /* Options are unescaped into one copy of the list, each ending where its comma was or earlier. */
    char *option = arena_strdup(arena, list);
    for (const char *next = list; *next; next += *next == ',') {
        char *end = option;
        for (; *next && *next != ','; next++) {
            next += next[0] == '\\' && (next[1] == ',' || next[1] == '\\');
            *end++ = *next;
        }
        *end = '\0';
        if (*option)
            add_option(arena, options, option);
        option = end + 1;
    }
}

bool options_given(const Options *options, const char *key)
{
    return key_given(options, key_named(key));
}

static void finish_quantizing(Options *options)
{
    View *view = &options->view;
    bool is_grouped = view->quant && view->quant->is_grouped;
    for (OptionKey key = KEY_BITS; key <= KEY_EXTRA_GROUPING; key++)
        if (key_given(options, key) && !is_grouped)
            refuse_option("%s= belongs to quant=int8; add that, or leave it out", key_names[key]);
    if (!is_grouped)
        return;
    view->bits = view->bits ? view->bits : DEFAULT_BITS;
    view->groups = view->groups ? view->groups : DEFAULT_GROUPS;
    view->extra_grouping |= !key_given(options, KEY_EXTRA_GROUPING);
}

static void finish_stages(View *view)
{
    int model_chunks = MAX(view->vpp, 1);
    if (view->pp * model_chunks > MAX_STAGES)
        refuse_option("pp=%d with vpp=%d makes more than %d model chunks", view->pp, model_chunks,
                      MAX_STAGES);
    if (!view->stage_bounds)
        return;
    int stages = view->stage_bounds - 1;
    if (!view->pp)
        view->pp = MAX(stages / model_chunks, 1);
    if (stages != view->pp * model_chunks)
        refuse_option("stages= names %d stages, but pp= and vpp= make %d; give the first layer of each, then "
                      "the count of layers",
                      stages, view->pp * model_chunks);
}

void options_finish(Options *options)
{
    View *view = &options->view;
    finish_quantizing(options);
    finish_stages(view);

    if (view_has_codec_for(view, CODEC_FOR_GGUF) && !*view->as)
        strcpy(view->as, "gguf");
    if (view->merged_lora && !*view->as)
        strcpy(view->as, "hf");
    if (view->master_weights && !view->dtype)
        view->dtype = FLOAT32;
    const char *dropping = view->quant            ? "quant="
                           : view->merged_lora    ? "lora=merge"
                           : view->master_weights ? "weights=master"
                                                  : NULL;
    if (dropping && key_given(options, KEY_OPTIMIZER) && !view->drop_optimizer)
        refuse_option("%s drops the optimizer; leave out optimizer=keep", dropping);
    view->drop_optimizer |= dropping || (*view->as && !key_given(options, KEY_OPTIMIZER));

    const SourceOptions *source = &options->source;
    if (source->kv_heads && source->heads % source->kv_heads)
        refuse_option("kv_heads=%" PRId64 " does not divide heads=%" PRId64, source->kv_heads, source->heads);
}
