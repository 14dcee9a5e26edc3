"""What the tests share.

mounts   run the binary, mount, export, expect a refusal
models   tiny whole models, and shards cut from them with no help from ckptfs
trees    load checkpoints and compare them bit for bit
ranks    run a function on several gloo ranks
judges   other projects' loaders, ready to use on a CPU
docs     the examples in the manual
"""
