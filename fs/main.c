#include <errno.h>
#include <fcntl.h>
#include <fuse_lowlevel.h>
#include <malloc.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "fs/commands/commands.h"
#include "kernels/kernels.h"
#include "reshard/base/address_space.h"
#include "reshard/base/log.h"
#include "reshard/base/spelling.h"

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
          "'ckptfs help COMMAND' says more; 'ckptfs help mount' lists the options.\n",
          out);
}

static bool is_flag(const char *word, const char *short_form, const char *long_form)
{
    return !strcmp(word, short_form) || !strcmp(word, long_form);
}

/* The command that differs from the word by at most `edits`, or NULL. */
static const Command *command_near(const char *word, size_t edits)
{
    const Command *nearest = commands[0];
    for (size_t i = 1; i < COUNT_OF(commands); i++)
        if (edit_distance(word, commands[i]->name) < edit_distance(word, nearest->name))
            nearest = commands[i];
    return edit_distance(word, nearest->name) <= edits ? nearest : NULL;
}

static int refuse_command(const char *word, const Command *nearest)
{
    Error error;
    error_set(&error, EINVAL, "there is no command %.200s; the nearest is %s", word, nearest->name);
    log_error(&error);
    return EXIT_WRONG_CALL;
}

static int help(const char *topic)
{
    if (!topic) {
        print_help(stdout);
        return 0;
    }
    const Command *command = command_near(topic, SIZE_MAX);
    if (strcmp(topic, command->name) != 0)
        return refuse_command(topic, command);
    return command_run(command, 2, (char *[]){(char *)command->name, "--help", NULL});
}

static int dispatch(int argc, char **argv)
{
    if (argc < 2) {
        print_help(stderr);
        return EXIT_WRONG_CALL;
    }
    if (is_flag(argv[1], "-h", "--help"))
        return help(NULL);
    /* Any other word is a source, if there is a file of that name. */
    bool is_word = *argv[1] != '-' && !strchr(argv[1], '/') && access(argv[1], F_OK) != 0;
    if (!strcmp(argv[1], "help") && (is_word || argc < 3 || command_near(argv[2], 0)))
        return help(argv[2]);
    if (is_flag(argv[1], "-V", "--version")) {
        printf("ckptfs %s\nback ends: %s\nlibfuse %s\n", CKPTFS_VERSION, kernel_back_ends(),
               fuse_pkgversion());
        return 0;
    }
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        if (!strcmp(argv[1], commands[i]->name))
            return command_run(commands[i], argc - 1, argv + 1);
    const Command *meant = is_word ? command_near(argv[1], 2) : NULL;
    return meant ? refuse_command(argv[1], meant) : command_run(commands[0], argc, argv);
}

/* If a standard stream is closed, the next file opened would take its place and get its output. */
static bool fill_standard_streams(void)
{
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) != fd)
            return false;
    return true;
}

/* glibc reserves 64 MiB of address space for each thread's heap. */
static void share_one_heap_if_limited(void)
{
#ifdef M_ARENA_MAX
    if (address_space_left() != UINT64_MAX)
        mallopt(M_ARENA_MAX, 1);
#endif
}

int main(int argc, char **argv)
{
    if (!fill_standard_streams())
        return EXIT_REFUSED;
    share_one_heap_if_limited();
    int status = dispatch(argc, argv);
    if (!fflush(stdout) && !ferror(stdout))
        return status;
    Error error;
    error_from_errno(&error, "cannot write the output");
    return command_refuse(&error);
}
