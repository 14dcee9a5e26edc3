#include "fs/base/pathname.h"
#include "fs/cli/detach.h"
#include "fs/commands/commands.h"
#include "fs/mount/point.h"
#include "fs/mount/session.h"

static const char help[] =
    "Example:\n"
    "  ckptfs checkpoints/ /mnt/ckpt -o mp=4,dtype=bf16\n"
    "  mount -t fuse.ckptfs checkpoints/ /mnt/mp8     (a mount point named like a view is that view)\n"
    "  fusermount3 -u /mnt/ckpt                       (unmounts)\n"
    "With no view, every view is a folder of the mount: MNT/mp4/, MNT/mp4-pp2-bf16/.\n"
    "\n"
    "  -f, --foreground     stay in the foreground, with messages on stderr\n"
    "  -o, --options LIST   any of these, between commas:\n"
    "\n"
    "The view:\n"
    "  mp=N pp=N vpp=N ep=N dp=N     tensor, pipeline, virtual pipeline, expert and data-parallel sizes\n"
    "  stages=0:3:6                  the first layer of each stage, then the count\n"
    "  dtype=fp32|fp16|bf16          cast the model's floating tensors\n"
    "  quant=int8|row8|row4          int8 takes bits=8, groups=64, extra_grouping=on|off\n"
    "  quant=fp8|fp8_block|w8a16|w4a16   a Hugging Face folder for vLLM, SGLang or transformers\n"
    "  quant=q8_0|q4_0|q4_k_m|q6_k   one GGUF file for llama.cpp; as=gguf alone gives floats\n"
    "  optimizer=keep|drop\n"
    "  weights=model|master          the job's weights, or the optimizer's in fp32\n"
    "  lora=merge                    add a PEFT adapter into its base\n"
    "  as=FAMILY dialect=NAME        convert to another family's files\n"
    "  format=torch|torch_dist       Megatron's per-rank files, or its distributed checkpoint\n"
    "The source, where its files do not say:\n"
    "  family=NAME rules=FILE qkv=blocks|interleaved heads=N kv_heads=N vocab=N vocab_multiple=N\n"
    "  unknown=refuse|replicate replicas=check|first|mean\n"
    "  config=PATH                   the model's config.json, or its folder\n"
    "  base=PATH                     the model that an adapter belongs to\n"
    "  ignore=NAME:NAME              settings that do not affect the model's output\n"
    "  strict=on|off                 refuse where ckptfs would only warn\n"
    "The mount:\n"
    "  save=DIR                      make it writable; what is written goes to DIR\n"
    "  cache_dir=DIR cache_max=SIZE cache=auto|all|off\n"
    "  device=auto|cpu|cuda[:N] crc=on|off io=auto|direct|cached\n"
    "  and the ordinary ones, such as ro, allow_other and nofail\n";

static int run_mount(Call *call)
{
    Error error;
    char point[PATH_MAX];
    if (!point_resolve(point, call->operands.items[1], &error))
        return command_refuse(&error);
    if (!call_take_view_from(call, point, &error))
        return command_wrong_call(call->command, "the mount point %s", error.message);
    if (call->options.save && !call->options.has_view)
        return command_wrong_call(call->command,
                                  "save= needs one view, since a save folder holds the files of one; add "
                                  "mp=N, or name the mount point like a view, as in mp4");
    if (!call_check_view_name(call, point, &error))
        return command_refuse(&error);

    bool detaches = !call->flag['f'];
    if (detaches && !detach_begin(&error))
        return command_refuse(&error);
    Session *session = session_open(call->operands.items[0], point, &call->options, &error);
    if (!session)
        return command_refuse(&error);
    if (detaches)
        detach_finish();
    int status = session_serve(session, &error) ? 0 : command_refuse(&error);
    session_close(session);
    return status;
}

const Command mount_command = {
    .name = "mount",
    .usage = "[mount] SRC MNT [-f] [-o OPTIONS]",
    .summary = "Mount the checkpoint SRC, a folder, a file or a descriptor, on the folder MNT.",
    .help = help,
    .min_operands = 2,
    .max_operands = 2,
    .flags = {{"foreground", no_argument, NULL, 'f'}},
    .run = run_mount,
};
