"""The torch solver on a GPU against the same machine's CPU."""

import torch
from timing import print_table, seconds
from workloads import LEVELS, monotone, rising, step

import torchksos as ks


def timed(device, shape, inputs, options):
    layer = monotone(inputs, solver="torch", **options).to(device)
    run = step(layer, *(tensor.to(device) for tensor in rising(*shape, inputs=inputs)))
    run()
    return seconds(lambda: (run(), torch.cuda.synchronize()))


def main():
    works = {
        "one problem": ((200,), 1, {}),
        "batch 1,024": ((1024, 200), 1, {}),
        "1,000,000 rows": ((1_000_000,), 1, {}),
        "5 quantiles, N = 156,570": ((156_570,), 1, {"loss": ks.Pinball(LEVELS)}),
        "three inputs, σ = 0.3": ((400,), 3, {"kernel": ks.Gaussian(0.3)}),
    }
    times = ((name, timed("cpu", *work), timed("cuda", *work)) for name, work in works.items())
    rows = ((name, 1e3 * cpu, 1e3 * gpu, cpu / gpu) for name, cpu, gpu in times)
    title = f"{torch.cuda.get_device_name()} against {torch.get_num_threads()} CPU threads"
    print_table(title, ["work, forward + backward", "CPU, ms", "CUDA, ms", "ratio"], rows)


if __name__ == "__main__":
    main()
