"""What one layer of Llama-3.1-8B asks of a GPU, on the simulated one, in bfloat16.

Usage: python -m benchmarks.gpu_model [--contexts 32k,128k,1m] [--kernels] [--flat] [--chunk 8k]

Counts are exact. Times are modelled for an RTX 4090 (tests/simulated_gpu/timing.py), and no GPU has
calibrated them. The compiled kernels run on random keys, for one KV head that stands for all eight.
"""

import argparse
from dataclasses import replace

import torch

from kvstream_torch import KVStream
from kvstream_torch._base.options import parse_size
from kvstream_torch.kernels.layout import FIRST, GROUP
from tests.simulated_gpu import card, install

HEADS, MEMBERS, HEAD_DIM = 8, 4, 128
# The second is what clock misses in a trace of granite-4.0-350m on prose at 32K, when a pool holds
# four times the pages of a call, as it does by default.
MISS_SHARES = 0.01, 0.045
# In both granites, the half of the channels that matters most has three quarters of the variance.
_ROTARY_WIDTHS = torch.tensor([1.5, 0.5]).sqrt().repeat(HEAD_DIM // 2).bfloat16()
_DRIFT = 0.3  # of a step's queries from the last step's
_APPENDED = 8192  # tokens at a time


def random_tokens(heads, tokens):
    return torch.randn(1, heads, tokens, HEAD_DIM).bfloat16()


def filled(tokens, options, widths):
    """A stream of one KV head on the GPU. The CPU's kernels seal it, being faster here."""
    ours, sealer = (KVStream(1, HEAD_DIM, **options) for _ in range(2))
    card.runs_kernels = False
    while (left := min(tokens - ours.length, _APPENDED)) > 0:
        k, v = random_tokens(1, left) * widths, random_tokens(1, left)
        sealer.append(k, v)
        ours.append(k.cuda(), v.cuda())
    ours.reserve(tokens + GROUP)
    card.runs_kernels = True
    torch.cuda.synchronize()
    for own, sealed in zip(*(each._layer.store.groups[0] for each in (ours, sealer)), strict=False):
        own.pages.copy_(sealed.pages)
        own.header.copy_(sealed.header)
        own.digest.copy_(sealed.digest)
    return ours


def arrange_pool(store, pool, call, miss_share):
    """Fills it as far as there are pages, with all but that share of those that the call needs."""
    called = call.pages[0, 0, : call.counts[0, 0]].cpu().long()
    hits = called[torch.randperm(len(called))[max(round(miss_share * len(called)), 1) :]]
    others = torch.randperm(int(call.sealed_counts[0, 0]))
    pages = torch.cat([hits, others[~torch.isin(others, called)]])[: pool.page_in.shape[2]]
    slots = torch.randperm(len(pages))
    pool.page_in.fill_(-1)[0, 0, slots] = pages.int().cuda()
    pool.slot_of.fill_(-1)[0, 0, pages] = slots.int().cuda()
    pool.used.copy_(torch.randint(2, pool.used.shape))
    places = (divmod(page, store.layout.group_pages) for page in hits.tolist())
    stored = torch.stack([store.groups[0][group].pages[0, at] for group, at in places])
    pool.data[0, 0, slots[: len(hits)]] = stored.cuda()


def decode_steps(tokens, options, widths, miss_shares):
    """The launches of a step for each share."""
    from tests.simulated_gpu.timing import timing

    stream, topic = filled(tokens, options, widths), random_tokens(MEMBERS, 1)
    store, kernels = stream._layer.store, stream._layer.store.kernels
    for share in miss_shares:

        def resolve(pool, selection, share=share):
            arrange_pool(store, pool, selection.call, share)
            kernels.resolve(pool, selection)

        store.kernels = replace(kernels, resolve=resolve)
        q = 2 * (topic + _DRIFT * random_tokens(MEMBERS, 1))
        for history in stream._layer.selector.histories:  # a steady choice would be ranked sooner
            history.zero_()
        with timing(copies=HEADS) as launches:
            stream(*(x.cuda() for x in (q, random_tokens(1, 1), random_tokens(1, 1))))
        yield launches


def show_steps(contexts, options, widths, by_kernel):
    from tests.simulated_gpu.timing import DRAM_BYTES_PER_US, LAUNCH_US

    def row(name, *steps):
        first = steps[0]
        barriers, read = sum(x.barriers for x in first), sum(x.dram_bytes for x in first) / 2**20
        times = "".join(f"{sum(x.microseconds for x in step):12.1f}" for step in steps)
        return f"{name:<12}{len(first):9}{barriers:9}{read:9.1f}{times}"

    shares = "".join(f"{share:7.1%} miss" for share in MISS_SHARES)
    print("A decode step. Modelled µs, by the share of its pages that miss:")
    print(f"{'context':<12} launches barriers MiB read{shares}   dense")
    for tokens in contexts:
        steps = [*decode_steps(tokens, options, widths, MISS_SHARES)]
        dense = 4 * HEADS * tokens * HEAD_DIM / DRAM_BYTES_PER_US + 3 * LAUNCH_US
        print(row(f"{tokens:,}", *steps) + f"{dense:8.0f}", flush=True)
        for own in zip(*steps, strict=True) if by_kernel else ():
            lines = ", ".join(f"{line} {share:.0%}" for line, share in own[0].hottest)
            print(row(f"  {own[0].name}", *([x] for x in own)), f"{own[0].blocks:6} blocks;", lines)
    (sealing,) = decode_steps(FIRST + 4 * GROUP - 1, options, widths, MISS_SHARES[:1])
    append = next(launch.microseconds for launch in sealing if launch.name == "append")
    print(f"One step in {GROUP} seals a group, and its append takes {append:.0f} µs.")


def show_chunks(contexts, options, tokens):
    """No kernel runs, so this cannot say which pages the chunk would choose."""
    card.runs_kernels = False
    stream, kv = KVStream(HEADS, HEAD_DIM, **options), random_tokens(HEADS, tokens).cuda()
    q = random_tokens(HEADS * MEMBERS, tokens).cuda()
    print(f"A chunk of {tokens:,} tokens, early in a prompt:")
    print(f"{'context':<12} launches operators waits  MiB of scratch and output")
    for past in sorted(contexts):
        while stream.length < past:
            stream.append(*[kv[:, :, : past - stream.length]] * 2)
        stream._prompt_length = 2 * (past + tokens)
        stream.reserve(stream.length + tokens)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with card.counting() as counts:
            stream(q, kv, kv)
        scratch = (torch.cuda.max_memory_allocated() - before) / 2**20
        print(f"{past:<12,}{counts.launches:9}{counts.operators:10}{counts.waits:6}{scratch:27.0f}")


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contexts", default="32k,128k,1m")
    parser.add_argument("--kernels", action="store_true", help="add a row for each launch")
    parser.add_argument("--flat", action="store_true", help="keys whose channels are all alike")
    parser.add_argument("--chunk", help="count a chunk of a prompt of this size instead")
    parser.add_argument("--options", default="", metavar="NAME=VALUE,...")
    args = parser.parse_args()
    contexts = [parse_size("each of --contexts", text) for text in args.contexts.split(",")]
    options = dict(each.split("=") for each in args.options.split(",") if each)
    install()
    torch.manual_seed(0)
    if args.chunk:
        show_chunks(contexts, options, parse_size("--chunk", args.chunk))
    else:
        show_steps(contexts, options, 1 if args.flat else _ROTARY_WIDTHS, args.kernels)


if __name__ == "__main__":
    main()
