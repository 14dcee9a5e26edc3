#include "fs/cli/command.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "fs/base/pathname.h"
#include "reshard/base/doubts.h"
#include "reshard/base/log.h"

enum { OPERAND = 1 }; /* what getopt returns for one, when its letters start with '-' */

typedef struct {
    Arena *arena;
    int argc;
    char **argv;
    Call call;
} Parse;

int command_refuse(const Error *error)
{
    log_error(error);
    return EXIT_REFUSED;
}

int command_wrong_call(const Command *command, const char *format, ...)
{
    Error error = {.code = EINVAL};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error.message, sizeof error.message, format, arguments);
    va_end(arguments);
    log_error(&error);
    fprintf(stderr, "usage: ckptfs %s\nSee 'ckptfs %s --help'.\n", command->usage, command->name);
    return EXIT_WRONG_CALL;
}

bool call_take_view_from(Call *call, const char *path, Error *error)
{
    Options *options = &call->options;
    if (!options->has_view)
        options->has_view = view_parse(pathname_last(path), &options->view, error);
    return options->has_view || error->code == ENOENT;
}

/* Whether `view` has all that `part` asks for. */
static bool view_includes(const View *view, const View *part)
{
    char words[VIEW_NAME_SIZE + 2] = "-";
    char wanted[VIEW_NAME_SIZE];
    view_name(view, words + 1);
    words[strlen(words)] = '-';
    View rest = *part;
    rest.drop_optimizer &= *rest.as != '\0'; /* so that only optimizer=keep is spelled */
    view_name(&rest, wanted);
    for (char *left = wanted; left;) {
        char word[VIEW_NAME_SIZE + 2];
        snprintf(word, sizeof word, "-%s-", strsep(&left, "-"));
        if (strcmp(word, "-source-") != 0 && !strstr(words, word))
            return false;
    }
    return view->drop_optimizer || !part->drop_optimizer;
}

bool call_check_view_name(const Call *call, const char *path, Error *error)
{
    const Options *options = &call->options;
    View named;
    if (!view_parse(pathname_last(path), &named, error) || view_includes(&options->view, &named))
        return true;
    char view[VIEW_NAME_SIZE];
    view_name(&options->view, view);
    return doubt_raise(
        options->source.strict, error,
        "%s is named like a view, but the name does not count where -o gives a view option, so it "
        "holds the view %s; give the whole view with -o, or choose another name",
        path, view);
}

static void parse_flags(Parse *parse)
{
    Call *call = &parse->call;
    struct option flags[COUNT_OF(call->command->flags) + 3] = {{"options", required_argument, NULL, 'o'},
                                                               {"help", no_argument, NULL, 'h'}};
    memcpy(flags + 2, call->command->flags, sizeof call->command->flags);
    Buffer letters = {0};
    buffer_printf(parse->arena, &letters, "-:");
    for (const struct option *flag = flags; flag->name; flag++)
        buffer_printf(parse->arena, &letters, "%c%s", flag->val, flag->has_arg ? ":" : "");

    for (int at = optind, letter;
         (letter = getopt_long(parse->argc, parse->argv, letters.items, flags, NULL)) >= 0; at = optind) {
        if (letter == '?' || letter == ':')
            refuse(letter == '?' ? "unknown flag %s" : "%s needs an argument", parse->argv[at]);
        if (letter == OPERAND)
            PUSH(parse->arena, call->operands, optarg);
        else if (letter == 'o')
            PUSH(parse->arena, call->lists, optarg);
        else
            call->flag[letter] = optarg ? optarg : "";
    }
}

static void parse_call(void *argument)
{
    Parse *parse = argument;
    Call *call = &parse->call;
    const Command *command = call->command;
    parse_flags(parse);
    if (call->flag['h'])
        return;

    FOR_EACH(list, call->lists)
        options_parse(parse->arena, &call->options, *list);
    if (command->takes_program)
        call->program = parse->argv + optind;
    for (int i = optind; i < parse->argc && !command->takes_program; i++)
        PUSH(parse->arena, call->operands, parse->argv[i]);
    FOR_EACH(operand, call->operands)
        if (!**operand)
            refuse("an argument is empty");
    if (call->operands.count < command->min_operands)
        refuse("too few arguments");
    if (call->operands.count > command->max_operands)
        refuse("one argument too many: %s", call->operands.items[command->max_operands]);
    if (call->program && !*call->program)
        refuse("no program follows --");
    options_finish(&call->options);
}

int command_run(const Command *command, int argc, char **argv)
{
    Parse parse = {arena_new(), argc, argv, {.command = command}};
    if (!parse.arena)
        return command_refuse(&(Error){ENOMEM, "out of memory"});
    parse.call.arena = parse.arena;
    int status = 0;
    Error error;
    if (!attempt(parse_call, &parse, &error))
        status = command_wrong_call(command, "%s", error.message);
    else if (parse.call.flag['h'])
        printf("usage: ckptfs %s\n\n%s\n\n%s", command->usage, command->summary, command->help);
    else
        status = command->run(&parse.call);
    arena_free(parse.arena);
    return status;
}
