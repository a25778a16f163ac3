"""What each call costs an H100. Three rates were fitted to upstream's logs, and the others are assumed."""

# In seconds, bytes and FLOPs.
HALF = 600e12  # fitted: bf16 products, sustained
COLLECTIVE = 60e-6  # fitted: added to each, with the wait for the slowest rank
QR = 6.9e-6  # fitted: a column of geqrf and orgqr together
PRODUCT = {"bf16": HALF, "fp16": HALF, "8bit": 1200e12, "tf32": 400e12, "fp32": 50e12, "fp64": 50e12}
ENTRY_BYTES = {"bf16": 2, "fp16": 2, "8bit": 1, "tf32": 4, "fp32": 4, "fp64": 8}
ATTENTION = {"cudnn": 360e12, "flash": 228e12, "efficient": 120e12}
MEMORY, PCIE, NVLINK = 3e12, 25e9, 350e9
KERNEL, LAUNCH = 2e-6, 8e-6  # what a launch costs the device, and the host
QUEUE = 1024  # launches by which the host can be ahead of a stream
# A solver takes a time for each column, and then so many FLOPs for each column² · row, at the fp32 rate.
SOLVER = {
    "geqrf": (0.8 * QR, 4 / 3),
    "orgqr": (0.2 * QR, 4 / 3),
    "syevd": (15e-6, 10),
    "potrf": (0.6e-6, 1 / 3),
    "trsm": (0.3e-6, 1),
}
# How much of the GPU a call takes; others take all. When streams ask for more than all, each slows in proportion.
SHARE = {"solver": 0.5, "collective": 0.15, "transfer": 0.0}
CAPACITY = 80e9  # of the 85 GB, CUDA's context, NCCL and the allocator's gaps take some


def price(kind: str, name: str, numbers: list[float], ranks: int) -> tuple[float, float]:
    """A call's FLOPs or bytes, and its seconds on an idle GPU."""
    match kind, numbers:
        case "product", [batch, m, n, k]:
            flops, entries = 2 * batch * m * n * k, batch * (m * n + m * k + n * k)
            return flops, KERNEL + max(flops / PRODUCT[name], entries * ENTRY_BYTES[name] / MEMORY)
        case "attention", [flops, _]:
            return flops, flops / ATTENTION[name]
        case "solver", [batch, columns, rows]:
            latency, factor = SOLVER[name]
            return 0, latency * columns + batch * factor * columns**2 * rows / PRODUCT["fp32"]
        case "collective", [size]:
            size *= ranks if name in ("all_gather", "reduce_scatter") else 1
            trips = 1 if name in ("broadcast", "reduce") else (2 if name == "all_reduce" else 1) * (ranks - 1) / ranks
            return size, COLLECTIVE + trips * size / NVLINK if ranks > 1 else KERNEL
        case "aten", [size]:  # its launches have lines of their own
            return size, size / MEMORY
        case "triton" | "copy" | "transfer", [size]:
            return size, KERNEL + size / (PCIE if kind == "transfer" else MEMORY)
    return 0, KERNEL
