"""bench_torch.py cpu|cuda[:N]: the rates of torch and DeepSpeed, to set beside those of bench.c."""

import importlib.util
import sys
import time

import torch

SHAPE = (16384, 8192)  # 256 MiB of fp16
PASSES = 3


def report(name, weights, operation, clock):
    seconds = []
    for _ in range(PASSES):
        start = clock()
        operation(weights)
        seconds.append(clock() - start)
    print(f"{name:<34} {weights.nbytes / min(seconds) / 1e9:6.2f}")


def row8(weights):
    scales = (weights.abs().amax(dim=-1) / 127).half()
    return torch.round(weights / scales[:, None]).to(torch.int8)


def operations(weights):
    yield "copy", weights, torch.clone
    yield "fp32 to fp16", weights.float(), torch.Tensor.half
    yield "fp16 to bf16", weights, torch.Tensor.bfloat16
    yield "row8 from fp16", weights, row8
    if importlib.util.find_spec("deepspeed"):
        from deepspeed.runtime.weight_quantizer import WeightQuantization

        def int8(data):
            return WeightQuantization().quantize_data(data, 8, 64)[0]

        yield "DeepSpeed int8, fp32", weights.float(), int8
        yield "DeepSpeed int8, fp16", weights, int8


def measure_cpu(weights):
    torch.set_num_threads(1)
    for name, data, operation in operations(weights):
        report(name, data, operation, time.thread_time)


def measure_gpu(weights, device):
    """On data already in the GPU, and from host memory to host memory, which is what a mount must do."""

    def clock():
        torch.cuda.synchronize(device)
        return time.perf_counter()

    for name, data, operation in operations(weights):
        report(f"{name}, resident", data.to(device), operation, clock)
        report(f"{name}, round trip", data, lambda host, run=operation: run(host.to(device)).cpu(), clock)


def main(device):
    if device != "cpu" and not torch.cuda.is_available():
        print(f"torch {torch.__version__} cannot use CUDA; skipping its rates")
        return
    weights = torch.randn(SHAPE).mul_(0.02).half()
    print(f"{f'torch {torch.__version__}, {device}':<34} {'GB/s':>6}")
    if device == "cpu":
        measure_cpu(weights)
    else:
        measure_gpu(weights, device)


if __name__ == "__main__":
    main(sys.argv[1])
