#include "fs/export/export.h"
#include "fs/base/pathname.h"
#include "fs/base/scope.h"
#include "fs/cli/setup.h"
#include "fs/commands/commands.h"

static const char help[] =
    "Example:\n"
    "  ckptfs export checkpoints/ checkpoints-mp4/ -o mp=4,dtype=bf16\n"
    "\n"
    "Each file appears whole, and the trackers (such as latest) last. After an interruption, run the same\n"
    "command again. Nothing in DST is ever overwritten. Under torchrun, mpirun or srun the processes divide\n"
    "the files among them.\n"
    "\n"
    "  -a, --alone          write every file, even under a launcher\n"
    "  -o, --options LIST   the view, and other options as for 'ckptfs mount --help'; with no view option,\n"
    "                       a DST named like a view is that view\n";

static bool export_to(const char *source, const char *path, const Options *options, Ranks ranks, Error *error)
{
    SCOPED(setup) Setup setup = {0};
    SCOPED(walk) Walk walk = {0};
    return setup_open(&setup, source, options, error) &&
           setup_exclude(&setup, path, "the folder to export to", error) &&
           engine_locate(setup.engine, path, false, error) && setup_start(&setup, options, error) &&
           walk_view(&walk, setup.engine, &options->view, error) &&
           export_walk(&walk, setup.runtime, path, ranks, error);
}

static int run_export(Call *call)
{
    Options *options = &call->options;
    Error error;
    char path[PATH_MAX];
    if (!pathname_resolve(path, call->operands.items[1], &error))
        return command_refuse(&error);
    if (!call_take_view_from(call, path, &error))
        return command_wrong_call(call->command, "the folder %s", error.message);
    if (options->save)
        return command_wrong_call(call->command, "save= is for a mount; export writes to DST");
    Ranks ranks = {0, 1};
    if (!call->flag['a'] && !ranks_from_environment(&ranks, &error))
        return command_wrong_call(call->command, "%s", error.message);
    if (!call_check_view_name(call, path, &error))
        return command_refuse(&error);
    /* The export is itself the lasting copy, and a second one in the cache would halve its speed. */
    if (!options_given(options, "cache"))
        options->runtime.cache = CACHE_OFF;
    return export_to(call->operands.items[0], path, options, ranks, &error) ? 0 : command_refuse(&error);
}

const Command export_command = {
    .name = "export",
    .usage = "export SRC DST [--alone] [-o OPTIONS]",
    .summary = "Write a view of the checkpoint SRC as real files in the folder DST.",
    .help = help,
    .min_operands = 2,
    .max_operands = 2,
    .flags = {{"alone", no_argument, NULL, 'a'}},
    .run = run_export,
};
