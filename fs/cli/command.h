/* A command of the ckptfs program, and one call of it. */
#pragma once

#include <getopt.h>

#include "reshard/options/options.h"

enum { EXIT_REFUSED = 1, EXIT_WRONG_CALL = 2 };

typedef struct Command Command;

typedef struct {
    const Command *command;
    Arena *arena;          /* lasts until the command returns */
    Strings lists;         /* every -o, as typed */
    Options options;       /* of every -o, finished */
    Strings operands;      /* as many as the command takes */
    char **program;        /* the words after "--", ending in NULL, for a command that takes a program */
    const char *flag[128]; /* by letter: its argument, "" if it has none, NULL if it was not given */
} Call;

struct Command {
    const char *name;
    const char *usage;   /* what follows "ckptfs " */
    const char *summary; /* one line, for the list of commands */
    const char *help;    /* the rest of --help, with an example */
    size_t min_operands, max_operands;
    bool takes_program;
    struct option flags[8]; /* besides -o and --help; `val` is the flag's short form, a letter */
    int (*run)(Call *call); /* returns the exit status */
};

/* Parses the words after argv[0] and runs the command, or answers --help. Returns the exit status. */
int command_run(const Command *command, int argc, char **argv);

/* Each says why on stderr, and returns its exit status. */
int command_refuse(const Error *error);
int command_wrong_call(const Command *command, const char *format, ...) PRINTF_LIKE(2, 3);

/* If no view option was given and the last name in `path` has the form of a view, makes that the view.
 * Fails if it has the form but is wrong. */
bool call_take_view_from(Call *call, const char *path, Error *error);

/* Raises a doubt if that name asks for something that the view does not have. */
bool call_check_view_name(const Call *call, const char *path, Error *error);
