"""Runs the model in a folder on two gloo processes over loopback, and leaves the results."""

import os
import sys
from pathlib import Path

import torch
import transformers

from kvstream_torch import StreamingCache, dump_kv_select
from tests.helpers import SPARSE
from tests.hf.models import logits


def run(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/meeting", rank=rank, world_size=2
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto")
    cache = StreamingCache(model, **SPARSE)
    with torch.no_grad(), dump_kv_select(cache, folder / "trace{rank}.bin"):
        out = logits(model, cache, torch.load(folder / "ids.pt"), [400, *[1] * 10])
    torch.save(out, folder / f"logits{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.multiprocessing.spawn(run, (Path(sys.argv[1]),), nprocs=2)
