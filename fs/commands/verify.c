#include "reshard/report/verify.h"

#include <stdio.h>

#include "fs/base/scope.h"
#include "fs/cli/progress.h"
#include "fs/cli/setup.h"
#include "fs/commands/commands.h"
#include "reshard/base/log.h"
#include "reshard/report/survey.h"

static const char help[] =
    "Example:\n"
    "  ckptfs verify checkpoints/\n"
    "  ckptfs verify checkpoints/ checkpoints-mp4-bf16/ -o dtype=bf16\n"
    "\n"
    "With one source, or one file, it reads every tag and every other file of tensors: CRCs, replicas, NaN\n"
    "and infinity, and optimizer files from another save. With two it checks the CRCs of their newest tags\n"
    "and compares the weights by value, whatever their sizes, padding, QKV order or family. Each finding "
    "is\n"
    "a line, and makes the exit status 1.\n"
    "\n"
    "  -o, --options LIST   as for 'ckptfs mount --help'; dtype= rounds both before comparing, and\n"
    "                       optimizer=keep compares the optimizer's state too; with one source,\n"
    "                       quant= also prints the error of each weight that it quantizes\n"
    "  -b, --second LIST    options such as qkv= or family= for B alone\n";

typedef struct {
    Call *call;
    Options second;
    Setup setups[2]; /* of no engine, for one file */
    Progress progress;
    Verifier verifier;
} Verification;

static void print_line(void *progress, const char *line)
{
    char shown[2 * sizeof(Error)];
    progress_end(progress);
    puts(printable(shown, sizeof shown, line));
    fflush(stdout);
}

static void expect(void *progress, uint64_t bytes)
{
    progress_end(progress);
    progress_begin(progress, "verified", bytes);
}

static void advance(void *progress, uint64_t bytes)
{
    progress_add(progress, bytes);
}

static void verify(void *argument)
{
    Verification *verification = argument;
    const Engine *a = verification->setups[0].engine;
    const Engine *b = verification->setups[1].engine;
    const Options *options = &verification->call->options;
    Likeness likeness = {options->view.dtype,
                         options_given(options, "optimizer") && !options->view.drop_optimizer};
    if (b)
        verify_same(&verification->verifier, a, b, likeness);
    else if (a)
        verify_source(&verification->verifier, a);
    else
        verify_file(&verification->verifier, verification->call->operands.items[0]);
}

static void parse_second(void *argument)
{
    Verification *verification = argument;
    const Call *call = verification->call;
    FOR_EACH(list, call->lists)
        options_parse(call->arena, &verification->second, *list);
    if (call->flag['b'])
        options_parse(call->arena, &verification->second, call->flag['b']);
    options_finish(&verification->second);
}

static bool open_sources(Verification *verification, Error *error)
{
    Call *call = verification->call;
    const Strings *paths = &call->operands;
    Setup *setups = verification->setups;
    if ((paths->count == 2 || !survey_is_file(paths->items[0])) &&
        !setup_open(&setups[0], paths->items[0], &call->options, error))
        return false;
    if (paths->count == 2 && !setup_open(&setups[1], paths->items[1], &verification->second, error))
        return false;
    call->options.runtime.cache = CACHE_OFF; /* it is the source that is in question */
    verification->verifier.runtime = setups[0].runtime = runtime_open(&call->options.runtime, error);
    return setups[0].runtime != NULL;
}

static int conclude(const Verifier *verifier, bool compares)
{
    size_t findings = verifier->findings.count;
    if (findings)
        printf("%zu finding%s in %zu tensors\n", findings, findings == 1 ? "" : "s", verifier->tensors);
    else
        printf("ok: %zu tensors are %s\n", verifier->tensors, compares ? "the same" : "sound");
    return findings ? EXIT_REFUSED : 0;
}

static int run_verify(Call *call)
{
    Verification verification = {.call = call};
    verification.verifier = (Verifier){.arena = arena_new(),
                                       .sums = sums_new(),
                                       .context = &verification.progress,
                                       .found = print_line,
                                       .measured = print_line,
                                       .expect = expect,
                                       .advance = advance};
    bool compares = call->operands.count == 2;
    Error error = {ENOMEM, "out of memory"};
    int status;
    if (call->flag['b'] && !compares) {
        status = command_wrong_call(call->command, "--second needs a second checkpoint");
    } else if (!attempt(parse_second, &verification, &error)) {
        status = command_wrong_call(call->command, "%s", error.message);
    } else {
        bool done = verification.verifier.arena && verification.verifier.sums &&
                    open_sources(&verification, &error) && attempt(verify, &verification, &error);
        progress_end(&verification.progress);
        status = done ? conclude(&verification.verifier, compares) : command_refuse(&error);
    }
    arena_free(verification.verifier.arena);
    sums_free(verification.verifier.sums);
    drop_setup(&verification.setups[1]);
    drop_setup(&verification.setups[0]);
    return status;
}

const Command verify_command = {
    .name = "verify",
    .usage = "verify SRC | A B [--second OPTIONS] [-o OPTIONS]",
    .summary = "Check a checkpoint's data, or whether two checkpoints hold the same model.",
    .help = help,
    .min_operands = 1,
    .max_operands = 2,
    .flags = {{"second", required_argument, NULL, 'b'}},
    .run = run_verify,
};
