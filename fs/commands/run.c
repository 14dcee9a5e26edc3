#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "fs/base/pathname.h"
#include "fs/base/scope.h"
#include "fs/cli/detach.h"
#include "fs/commands/commands.h"
#include "fs/mount/head_start.h"
#include "fs/mount/session.h"
#include "fs/run/lease.h"
#include "fs/run/program.h"
#include "fs/run/sharing.h"

static const char help[] =
    "Example:\n"
    "  ckptfs run checkpoints/ -o mp=4 -- torchrun --nproc-per-node 4 train.py --load {}\n"
    "  srun ckptfs run checkpoints/ -o mp=4 -- python train.py --load {}\n"
    "\n"
    "The mount's folder replaces every {} in COMMAND, and is in $CKPTFS_DIR. Signals and the exit status\n"
    "are passed on. Calls on one node with the same source and options share one daemon, and the last to\n"
    "end unmounts.\n"
    "\n"
    "  -o, --options LIST   the view, and other options as for 'ckptfs mount --help'\n";

typedef struct {
    Call *call;
    const char *terms;
    Lease lease;
} Run;

static void find_terms(void *argument)
{
    Run *run = argument;
    run->terms = sharing_terms(run->call);
}

/* Later calls take the mount for what the terms say, so they must have held while it started. */
static void confirm_terms(void *argument)
{
    const Run *run = argument;
    if (strcmp(run->terms, sharing_terms(run->call)) != 0)
        refuse("the source or the rules file was replaced while the mount started; try again");
}

static void fill_in_folder(void *argument)
{
    Run *run = argument;
    Arena *arena = run->call->arena;
    if (setenv("CKPTFS_DIR", run->lease.point, 1))
        refuse_out_of_memory();
    for (char **word = run->call->program; *word; word++) {
        Buffer filled = {0};
        const char *rest = *word;
        for (const char *mark; (mark = strstr(rest, "{}")); rest = mark + 2)
            buffer_printf(arena, &filled, "%.*s%s", (int)(mark - rest), rest, run->lease.point);
        buffer_printf(arena, &filled, "%s", rest);
        *word = filled.items;
    }
}

static int serve(Run *run)
{
    /* A launcher may wait for the other end of a descriptor that it gave the rank. */
    close(run->lease.lock);
#ifdef SYS_close_range
    syscall(SYS_close_range, STDERR_FILENO + 1, ~0U, 0);
#endif
    Error error;
    if (!detach_begin(&error))
        return command_refuse(&error);
    Session *session =
        session_open(run->call->operands.items[0], run->lease.point, &run->call->options, &error);
    if (!session)
        return command_refuse(&error);
    bool served = attempt(confirm_terms, run, &error) && lease_watch(&run->lease, &error);
    if (served) {
        detach_finish();
        served = session_serve(session, &error);
    }
    session_close(session);
    lease_stop_watching();
    return served ? 0 : command_refuse(&error);
}

/* The daemon says why it fails. */
static bool start_daemon(Run *run)
{
    pid_t child = fork();
    if (!child)
        exit(serve(run));
    int status;
    if (child > 0 && TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child)
        return !status;
    Error error;
    error_from_errno(&error, "cannot start the daemon");
    return !command_refuse(&error);
}

/* The program saw only an errno, and the reasons are about to go with the mount. */
static void show_errors(const Lease *lease)
{
    char path[PATH_MAX];
    FILE *errors =
        pathname_join(path, lease->point, ".ckptfs/errors", &(Error){0}) ? fopen(path, "re") : NULL;
    if (!errors)
        return;
    for (char line[4 * sizeof(Error)]; fgets(line, sizeof line, errors);)
        fprintf(stderr, "ckptfs: %s", line);
    fclose(errors);
}

static int run_run(Call *call)
{
    if (call->options.save && !call->options.has_view)
        return command_wrong_call(
            call->command, "save= needs one view, since a save folder holds the files of one; add mp=N");
    signal(SIGCHLD, SIG_DFL); /* if it were ignored, no child could be waited for */
    Run run = {.call = call};
    Error error;
    bool must_mount;
    if (!attempt(find_terms, &run, &error) || !lease_begin(&run.lease, run.terms, &must_mount, &error))
        return command_refuse(&error);

    int status = W_EXITCODE(EXIT_REFUSED, 0);
    if (!attempt(fill_in_folder, &run, &error)) {
        command_refuse(&error);
    } else if (!must_mount || start_daemon(&run)) {
        lease_admit(&run.lease);
        /* A lone process may be a launcher, whose ranks are not known. */
        Ranks ranks;
        if (ranks_from_environment(&ranks, &error) && ranks.size > 1)
            head_start_ask(run.lease.point, ranks);
        status = program_run(call->program);
        if (status)
            show_errors(&run.lease);
    }
    lease_end(&run.lease);
    program_release_signals();
    lease_await_daemon(&run.lease);
    return program_mimic(status);
}

const Command run_command = {
    .name = "run",
    .usage = "run SRC [-o OPTIONS] -- COMMAND...",
    .summary = "Mount the checkpoint SRC on a private folder for as long as COMMAND runs.",
    .help = help,
    .min_operands = 1,
    .max_operands = 1,
    .takes_program = true,
    .run = run_run,
};
