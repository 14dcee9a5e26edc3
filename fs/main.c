#include <fcntl.h>
#include <fuse_lowlevel.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "fs/commands/commands.h"
#include "kernels/kernels.h"

/* The first is what a call that names none means. */
static const Command *const commands[] = {
    &mount_command,  &run_command,  &inspect_command, &verify_command,
    &export_command, &warm_command, &cache_command,
};

static void print_help(FILE *out)
{
    fputs("ckptfs presents a model checkpoint at any parallelism, computed as it is read.\n\n", out);
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        fprintf(out, "  ckptfs %s\n      %s\n", commands[i]->usage, commands[i]->summary);
    fputs("  ckptfs --version\n\n"
          "Example:\n"
          "  ckptfs checkpoints/ /mnt/ckpt -o mp=4,dtype=bf16\n\n"
          "'ckptfs COMMAND --help' says more; 'ckptfs mount --help' lists the options.\n",
          out);
}

static bool is_flag(const char *word, const char *short_form, const char *long_form)
{
    return !strcmp(word, short_form) || !strcmp(word, long_form);
}

static int dispatch(int argc, char **argv)
{
    if (argc < 2) {
        print_help(stderr);
        return EXIT_WRONG_CALL;
    }
    if (is_flag(argv[1], "-h", "--help")) {
        print_help(stdout);
        return 0;
    }
    if (is_flag(argv[1], "-V", "--version")) {
        printf("ckptfs %s\nback ends: %s\nlibfuse %s\n", CKPTFS_VERSION, kernel_back_ends(),
               fuse_pkgversion());
        return 0;
    }
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (!strcmp(argv[1], commands[i]->name))
            return command_run(commands[i], argc - 1, argv + 1);
    return command_run(commands[0], argc, argv);
}

/* If a standard stream is closed, the next file opened would take its place and get its output. */
static bool fill_standard_streams(void)
{
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) != fd)
            return false;
    return true;
}

int main(int argc, char **argv)
{
    if (!fill_standard_streams())
        return EXIT_REFUSED;
    int status = dispatch(argc, argv);
    if (!fflush(stdout) && !ferror(stdout))
        return status;
    Error error;
    error_from_errno(&error, "cannot write the output");
    return command_refuse(&error);
}
