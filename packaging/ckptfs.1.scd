ckptfs(1)

# NAME

ckptfs - present a model checkpoint at any parallelism

# SYNOPSIS

*ckptfs* [*mount*] _SRC_ _MNT_ [*-f*] [*-o* _OPTIONS_]++
*mount -t fuse.ckptfs* _SRC_ _MNT_ [*-o* _OPTIONS_]++
*ckptfs run* _SRC_ [*-o* _OPTIONS_] *--* _COMMAND_...++
*ckptfs inspect* [*--json*] _PATH_ [*-o* _OPTIONS_]++
*ckptfs verify* _SRC_ | _A_ _B_ [*--second* _OPTIONS_] [*-o* _OPTIONS_]++
*ckptfs export* _SRC_ _DST_ [*--alone*] [*-o* _OPTIONS_]++
*ckptfs warm* _SRC_ [*--alone*] [*-o* _OPTIONS_]++
*ckptfs cache* [*show*|*prune*|*clear*] [*-o* _OPTIONS_]++
*ckptfs --version*

# DESCRIPTION

ckptfs shows a checkpoint that was saved at one parallel size as a job of
another size expects it. Bytes are computed as they are read. The source is
never written, and no pickle in it is run. _SRC_ is a folder of tags, one tag's
folder, one file of weights, or a DeepSpeed JSON descriptor.

A _view_ says how the checkpoint is presented. It is given as options, or as the
name of the mount point, such as *mp4-pp2-bf16*. A mount with no view holds
every view as a folder. A size that the view does not name is the source's,
except that it is 1 under *as* and for a distributed checkpoint, and that *pp*=1
or *stages* gives each stage one model chunk.

# COMMANDS

*mount*
	Mounts _SRC_ on _MNT_ and detaches, unless *-f* (*--foreground*) is given.
	Once detached, it sends messages to syslog. Unmount with *fusermount3 -u*.

*run*
	Mounts on a private folder for as long as _COMMAND_ runs. The folder replaces
	every *{}* and is in *CKPTFS_DIR*. Equal calls on one node share a daemon.

*inspect*
	Describes a checkpoint, or the tree of one file, from metadata alone. If a
	mount would refuse it, says why. *--json* prints JSON.

*verify*
	Checks the CRCs, replicas and finiteness of _SRC_, or whether _A_ and _B_ hold
	the same weights. *--second* gives options for _B_ alone.

*export*
	Writes the view as real files. It can be resumed, and overwrites nothing.

*warm*
	Fills the cache with the view, and returns when that is on disk.

*cache*
	Shows the cache, prunes it to *cache_max*, or clears it.

Under torchrun, mpirun or srun, *export* and *warm* divide the files among the
processes, unless *--alone* is given. Every command has *--help*.

# OPTIONS

Options follow *-o* (*--options*), between commas.

## The view

*mp*=_N_ (or *tp*=_N_), *pp*=_N_, *vpp*=_N_, *ep*=_N_, *dp*=_N_
	Tensor, pipeline, virtual pipeline, expert and data-parallel size.

*stages*=0:3:6
	The first layer of each pipeline stage, then the count of layers.

*dtype*=fp32|fp16|bf16
	Casts the model's floating tensors. torch's names, such as bfloat16, work too.

*quant*=int8|row8|row4, *bits*=_N_, *groups*=_N_, *extra_grouping*=on|off
	DeepSpeed's group-wise scheme with its settings, or GLM-130B's per-row one.

*quant*=fp8|fp8_block|w8a16|w4a16
	A quantized Hugging Face folder. No calibration is done.

*quant*=q8_0|q4_0|q4_k_m|q6_k
	GGUF's types; implies *as*=gguf.

*optimizer*=keep|drop
	The default is keep; *quant* implies drop. Under *as* the default is drop,
	and only *as*=megatron can keep it.

*weights*=model|master
	*master* gives the optimizer's fp32 weights, and drops its other state.

*lora*=merge
	Adds a PEFT adapter into its base, and presents a Hugging Face folder.

*as*=hf|megatron|llama|deepspeed|torchtitan|gguf, *dialect*=_NAME_
	Converts to another family's files.

*format*=torch|torch_dist
	A Megatron view as per-rank files, or as a distributed checkpoint that loads
	at any size.

## The source, where its files do not say

*family*=_NAME_, *rules*=_FILE_
	Skips detection; adds rules of your own.

*qkv*=blocks|interleaved, *heads*=_N_, *kv_heads*=_N_
	The QKV order of fused attention weights, and the head counts.

*vocab*=_N_, *vocab_multiple*=_N_
	The true vocabulary size, which the job pads to a multiple of the second
	times *mp*.

*unknown*=refuse|replicate
	What to do with a tensor that no rule covers, in a view that must cut it.

*replicas*=check|first|mean
	What to do with copies that should be equal and are not.

*config*=_PATH_
	The model's config.json, or a folder that holds it and the tokenizer.

*base*=_PATH_
	The model that an adapter belongs to.

*ignore*=_NAME_:_NAME_
	Settings of the source that you declare not to affect the model's output.

*strict*=on|off
	*on* refuses where ckptfs would only warn that something may be wrong.

## The mount

*save*=_DIR_
	Makes the mount writable; what is written goes to _DIR_.

*cache*=auto|all|off, *cache_dir*=_DIR_, *cache_max*=_SIZE_
	What is kept, where, and how much: by default a tenth of that disk.

*device*=auto|cpu|cuda[:_N_]
	Where kernels run. The default is *cpu*.

*crc*=on|off
	With off, the zip CRCs of storages are zeros, which torch ignores.

*io*=auto|direct|cached
	Whether reads go through the page cache. By default only safetensors and GGUF
	files do.

Ordinary options such as *ro*, *allow_other*, *nofail* and *x-systemd.\** are
accepted.

# FILES

_MNT_/.ckptfs/errors
	The latest errors in full, since a reader sees only an errno.

_MNT_/.ckptfs/stats.json
	Counters of bytes and of the cache.

$XDG_CACHE_HOME/ckptfs, ~/.cache/ckptfs, /var/cache/ckptfs
	The cache; the last is root's. It may be deleted at any time.

$TMPDIR/ckptfs-_UID_
	The mount points of *run*.

# EXIT STATUS

0 for success, 1 for a refusal or a finding of *verify*, 2 for a wrong call.
*run* exits as its command did.

# EXAMPLES

```
ckptfs inspect checkpoints/
ckptfs checkpoints/ /mnt/ckpt -o mp=4,dtype=bf16
ckptfs verify checkpoints/ /mnt/ckpt -o dtype=bf16
fusermount3 -u /mnt/ckpt
```

# SEE ALSO

*fusermount3*(1), *mount.fuse3*(8), *fstab*(5), and the pages in
share/doc/ckptfs under the installation prefix.
