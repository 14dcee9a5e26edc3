#include "fs/run/program.h"

#include <errno.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "reshard/base/arena.h"
#include "reshard/base/log.h"

enum { CANNOT_RUN = 126, NOT_FOUND = 127, SIGNALLED = 128 };

static const int passed_on[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU, SIGURG};

static int cannot_run(const char *name)
{
    Error error;
    error_from_errno(&error, "cannot run %s", name);
    log_error(&error);
    return error.code == ENOENT ? NOT_FOUND : CANNOT_RUN;
}

/* A terminal sends these to the whole process group, so the program has had them already. */
static bool is_from_keyboard(const siginfo_t *info)
{
    return info->si_code == SI_KERNEL && (info->si_signo == SIGINT || info->si_signo == SIGQUIT);
}

static sigset_t awaited_signals(void)
{
    sigset_t awaited;
    sigemptyset(&awaited);
    sigaddset(&awaited, SIGCHLD);
    for (size_t i = 0; i < COUNT_OF(passed_on); i++)
        sigaddset(&awaited, passed_on[i]);
    return awaited;
}

void program_release_signals(void)
{
    sigset_t awaited = awaited_signals();
    while (sigtimedwait(&awaited, NULL, &(struct timespec){0}) > 0)
        continue; /* these were meant for the program */
    sigprocmask(SIG_UNBLOCK, &awaited, NULL);
}

int program_run(char *const *words)
{
    sigset_t awaited = awaited_signals();
    sigset_t before;
    sigprocmask(SIG_BLOCK, &awaited, &before);

    pid_t parent = getpid();
    pid_t child = fork();
    if (child < 0)
        return W_EXITCODE(cannot_run(words[0]), 0);
    if (!child) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        sigprocmask(SIG_SETMASK, &before, NULL);
        if (getppid() == parent)
            execvp(words[0], words);
        _exit(cannot_run(words[0]));
    }
    int status = W_EXITCODE(CANNOT_RUN, 0);
    for (siginfo_t info; !waitpid(child, &status, WNOHANG);)
        if (sigwaitinfo(&awaited, &info) > 0 && info.si_signo != SIGCHLD && !is_from_keyboard(&info))
            kill(child, info.si_signo);
    return status;
}

int program_mimic(int status)
{
    if (WIFEXITED(status))
        return WEXITSTATUS(status);
    int number = WTERMSIG(status);
    sigset_t one;
    sigemptyset(&one);
    sigaddset(&one, number);
    prctl(PR_SET_DUMPABLE, 0); /* a core of this process would replace the program's */
    signal(number, SIG_DFL);
    sigprocmask(SIG_UNBLOCK, &one, NULL);
    raise(number);
    return SIGNALLED + number;
}
