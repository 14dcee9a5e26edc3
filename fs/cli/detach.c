#include "fs/cli/detach.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fs/cli/command.h"
#include "reshard/base/log.h"

static int ready = -1;

static int await_child(pid_t child, int from_child)
{
    char byte;
    if (TEMP_FAILURE_RETRY(read(from_child, &byte, 1)) == 1)
        return 0;
    int status = 0;
    if (TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child && WIFSIGNALED(status))
        log_notice("ended before mounting: %s", strsignal(WTERMSIG(status)));
    return WIFEXITED(status) && WEXITSTATUS(status) ? WEXITSTATUS(status) : EXIT_REFUSED;
}

bool detach_begin(Error *error)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC))
        return error_from_errno(error, "cannot make a pipe");
    pid_t child = fork();
    if (child < 0)
        return error_from_errno(error, "cannot start the daemon");
    close(ends[child ? 1 : 0]);
    if (child)
        _exit(await_child(child, ends[0]));
    ready = ends[1];
    return true;
}

void detach_finish(void)
{
    setsid();
    if (chdir("/"))
        log_notice("cannot leave the working folder");
    log_to_syslog();
    int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        dup2(null, fd);
    close(null);
    /* If whoever asked for the mount was killed meanwhile, nobody knows of it. */
    if (write(ready, "", 1) != 1)
        raise(SIGTERM);
    close(ready);
}
