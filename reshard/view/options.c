#include "reshard/view/options.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <string.h>
#include <sys/param.h>

#include "reshard/view/keys.h"
#include "reshard/view/values.h"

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

/* Edits between two words, a swap of neighbours being one. Looks at their first NAME_SIZE letters. */
static size_t distance(const char *a, const char *b)
{
    size_t rows = strnlen(a, NAME_SIZE);
    size_t columns = strnlen(b, NAME_SIZE);
    size_t edits[NAME_SIZE + 1][NAME_SIZE + 1] = {0};
    for (size_t i = 0; i <= rows; i++) {
        for (size_t j = 0; j <= columns; j++) {
            size_t least = MAX(i, j);
            if (i && j) {
                least = MIN(edits[i - 1][j], edits[i][j - 1]) + 1;
                least = MIN(least, edits[i - 1][j - 1] + (a[i - 1] != b[j - 1]));
            }
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
                least = MIN(least, edits[i - 2][j - 2] + 1);
            edits[i][j] = least;
        }
    }
    return edits[rows][columns];
}

_Noreturn static void refuse_unknown(const char *name, bool has_value)
{
    Key key = 0;
    for (Key other = 1; other < NO_KEY; other++)
        if (distance(name, key_names[other]) < distance(name, key_names[key]))
            key = other;
    const char *nearest = key_names[key];
    for (size_t i = 0; i < COUNT_OF(ordinary) && !has_value; i++)
        if (!strchr(ordinary[i], '*') && distance(name, ordinary[i]) < distance(name, nearest))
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
    Key key = key_named(name);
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
    for (Key key = KEY_BITS; key <= KEY_EXTRA_GROUPING; key++)
        if (key_given(options, key) && view->quant != QUANT_INT8)
            refuse_option("%s= belongs to quant=int8; add that, or leave it out", key_names[key]);
    if (view->quant != QUANT_INT8)
        return;
    view->bits = view->bits ? view->bits : DEFAULT_BITS;
    view->groups = view->groups ? view->groups : DEFAULT_GROUPS;
    view->extra_grouping |= !key_given(options, KEY_EXTRA_GROUPING);
}

static void finish_stages(View *view)
{
    int chunks = MAX(view->vpp, 1);
    if (view->pp * chunks > MAX_STAGES)
        refuse_option("pp=%d with vpp=%d makes more than %d stages", view->pp, chunks, MAX_STAGES);
    if (!view->stage_bounds)
        return;
    int stages = view->stage_bounds - 1;
    if (!view->pp)
        view->pp = MAX(stages / chunks, 1);
    if (stages != view->pp * chunks)
        refuse_option("stages= names %d stages, but pp= and vpp= make %d; give the first layer of each, then "
                      "the count of layers",
                      stages, view->pp * chunks);
}

void options_finish(Options *options)
{
    View *view = &options->view;
    finish_quantizing(options);
    finish_stages(view);

    if (view->quant || *view->as) {
        if (key_given(options, KEY_OPTIMIZER) && !view->drop_optimizer)
            refuse_option("%s= drops the optimizer; leave out optimizer=keep", view->quant ? "quant" : "as");
        view->drop_optimizer = true;
    }

    const SourceOptions *source = &options->source;
    if (source->kv_heads && source->heads % source->kv_heads)
        refuse_option("kv_heads=%" PRId64 " does not divide heads=%" PRId64, source->kv_heads, source->heads);
}
