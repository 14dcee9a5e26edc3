#include <stdio.h>
#include <sys/param.h>

#include "fs/base/scope.h"
#include "fs/cli/progress.h"
#include "fs/cli/setup.h"
#include "fs/commands/commands.h"
#include "reshard/base/log.h"
#include "reshard/format/text/json.h"
#include "reshard/report/describe.h"
#include "reshard/report/survey.h"
#include "reshard/rules/expr.h"

enum { WIDEST_COLUMN = 100 };

static const char help[] =
    "Example:\n"
    "  ckptfs inspect checkpoints/\n"
    "  ckptfs inspect --json checkpoints/global_step100/mp_rank_00_model_states.pt\n"
    "\n"
    "It lists a checkpoint's tags and describes the newest; give a tag's folder for another. If a mount\n"
    "would refuse it, that is part of the answer. Only metadata is read, and no pickle is run.\n"
    "\n"
    "  -j, --json           print JSON\n"
    "  -o, --options LIST   as for 'ckptfs mount --help'; a view is tried as a mount would try it\n";

/* Scalars as people read them, a list as its items, and a dict as options are typed. */
static const char *text_of(Arena *arena, const Object *value, const char *separator)
{
    char shown[sizeof(Error)];
    if (!object_is_container(value))
        return arena_strdup(arena, printable(shown, sizeof shown, value_text(arena, value)));
    Buffer text = {0};
    FOR_EACH(item, value->items)
        buffer_printf(arena, &text, "%s%s", text.count ? separator : "", text_of(arena, *item, ""));
    FOR_EACH(member, value->members)
        buffer_printf(arena, &text, "%s%s=%s", text.count ? separator : "", object_text(member->key),
                      text_of(arena, member->value, ""));
    return text.count ? text.items : "";
}

static const char *field(Arena *arena, const Object *entry, const char *key)
{
    return text_of(arena, object_get(entry, key), " ");
}

static void print_row(const char *title, const char *text)
{
    if (*text)
        printf("%-11s %s\n", title, text);
}

static const char *type_text(Arena *arena, const Object *entry)
{
    const Object *shape = object_get(entry, "shape");
    return arena_printf(arena, "%s [%s]%s", field(arena, entry, "dtype"),
                        text_of(arena, shape ? shape : object_get(entry, "rank_shape"), ", "),
                        shape ? "" : " on a rank");
}

static void print_tensors(Arena *arena, const Object *tensors)
{
    size_t names = 0;
    size_t types = 0;
    FOR_EACH(tensor, tensors->items) {
        names = MAX(names, strlen(field(arena, *tensor, "name")));
        types = MAX(types, strlen(type_text(arena, *tensor)));
    }
    FOR_EACH(tensor, tensors->items) {
        bool is_tied = object_get(*tensor, "tied_to");
        printf("  %-*s  %-*s  %s%s%s\n", (int)MIN(names, WIDEST_COLUMN), field(arena, *tensor, "name"),
               (int)types, type_text(arena, *tensor), field(arena, *tensor, "rule"),
               is_tied ? ", tied to " : "", is_tied ? field(arena, *tensor, "tied_to") : "");
    }
}

static void print_checkpoint(Arena *arena, const Object *checkpoint)
{
    print_row("family", field(arena, checkpoint, "family"));
    print_row("layout", arena_printf(arena, "%s, %s", field(arena, checkpoint, "layout"),
                                     field(arena, checkpoint, "sizes")));
    /* A checkpoint with no valid sizes was not read as far as its optimizer. */
    if (object_get(checkpoint, "valid_mp")) {
        print_row("facts", field(arena, checkpoint, "facts"));
        bool has_optimizer = !object_is_none(object_get(checkpoint, "optimizer"));
        print_row("optimizer", has_optimizer ? field(arena, checkpoint, "optimizer") : "none");
        print_row("valid mp", field(arena, checkpoint, "valid_mp"));
    }
    print_row("parameters", field(arena, checkpoint, "parameters"));
    print_row("tensors", arena_printf(arena, "%zu", object_get(checkpoint, "tensors")->items.count));
    print_tensors(arena, object_get(checkpoint, "tensors"));
}

static const char *quoted_for_shell(Arena *arena, const char *word)
{
    if (*word &&
        !word[strspn(word, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,:/@%")])
        return word;
    Buffer text = {0};
    for (const char *next = word; *next; next++)
        buffer_printf(arena, &text, *next == '\'' ? "'\\''" : "%c", *next);
    return arena_printf(arena, "'%s'", text.count ? text.items : "");
}

/* With the options that were needed to read the source. */
static void print_views(const Call *call, const Object *views)
{
    Arena *arena = call->arena;
    if (views->items.count)
        puts("views");
    FOR_EACH(view, views->items) {
        Buffer options = {0};
        buffer_printf(arena, &options, "%s", field(arena, *view, "options"));
        FOR_EACH(list, call->lists)
            buffer_printf(arena, &options, ",%s", *list);
        const char *command =
            arena_printf(arena, "ckptfs %s mnt -o %s", quoted_for_shell(arena, call->operands.items[0]),
                         quoted_for_shell(arena, options.items));
        printf("  %s  # %s\n", text_of(arena, object_string(arena, command), ""),
               field(arena, *view, "purpose"));
    }
}

static void print_source(Arena *arena, const Object *report)
{
    print_row("source", field(arena, report, "source"));
    print_row("tags", field(arena, report, "tags"));
    print_row("newest", field(arena, report, "newest"));
    print_row("size", size_text((uint64_t)object_get(report, "bytes")->integer).text);
    FOR_EACH(checkpoint, object_get(report, "checkpoints")->items)
        print_checkpoint(arena, *checkpoint);
    FOR_EACH(notice, object_get(report, "notices")->items)
        print_row("notice", text_of(arena, *notice, ""));
    FOR_EACH(doubt, object_get(report, "doubts")->items)
        print_row("doubt", text_of(arena, *doubt, ""));
    if (!object_is_none(object_get(report, "refusal")))
        print_row("refusal", field(arena, report, "refusal"));
}

static void print_tree(Arena *arena, const Object *entry, int depth)
{
    if (depth)
        printf("%*s%s: ", 2 * depth, "", field(arena, entry, "key"));
    if (object_get(entry, "shape"))
        fputs(type_text(arena, entry), stdout);
    else
        fputs(field(arena, entry, object_get(entry, "value") ? "value" : "type"), stdout);
    if (object_get(entry, "length"))
        printf(" of %s", field(arena, entry, "length"));
    if (object_get(entry, "same_as"))
        printf(", the same as %s", field(arena, entry, "same_as"));
    putchar('\n');
    const Object *children = object_get(entry, "children");
    for (size_t i = 0; children && i < children->items.count; i++)
        print_tree(arena, children->items.items[i], depth + 1);
}

typedef struct {
    const Call *call;
    const Engine *engine;
    bool is_file;
} Inspection;

static void inspect(void *argument)
{
    const Inspection *inspection = argument;
    const Call *call = inspection->call;
    Arena *arena = call->arena;
    const View *view = &call->options.view;
    Object *report = inspection->is_file ? describe_file(arena, call->operands.items[0])
                                         : describe_source(arena, inspection->engine, view);
    if (inspection->is_file)
        object_set(arena, report, "views", describe_views(arena, inspection->engine, view));
    if (call->flag['j']) {
        fputs(json_write(arena, report), stdout);
        return;
    }
    if (inspection->is_file)
        print_tree(arena, object_get(report, "tree"), 0);
    else
        print_source(arena, report);
    print_views(call, object_get(report, "views"));
}

static int run_inspect(Call *call)
{
    const char *path = call->operands.items[0];
    SCOPED(setup) Setup setup = {0};
    Error error;
    Inspection inspection = {call, .is_file = survey_is_file(path)};
    /* A file that is no source still has a tree to show. */
    if (setup_open(&setup, path, &call->options, &error))
        inspection.engine = setup.engine;
    else if (!inspection.is_file)
        return command_refuse(&error);
    return attempt(inspect, &inspection, &error) ? 0 : command_refuse(&error);
}

const Command inspect_command = {
    .name = "inspect",
    .usage = "inspect [--json] PATH [-o OPTIONS]",
    .summary = "Describe a checkpoint, or show the tree of one .pt or safetensors file.",
    .help = help,
    .min_operands = 1,
    .max_operands = 1,
    .flags = {{"json", no_argument, NULL, 'j'}},
    .run = run_inspect,
};
