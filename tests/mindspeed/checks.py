"""What one rank checks of its job. Run as `python -m tests.mindspeed.checks FOLDER FLAG…`."""

import json
import os
import sys
import threading
from contextlib import nullcontext
from pathlib import Path

from torch import distributed

import nbpkg
from tests.mindspeed import job
from tests.step.training import assert_peak_on_all_ranks, assert_unharmed, run_checks

BLOCKS = ["embedding", "transformer_block", "final_norm", "post_process"]


def training_peak():
    print("training peak over the allocator's:", assert_peak_on_all_ranks(job.build))


def blocks_and_losses():
    profile = assert_unharmed(job.build)
    assert profile.table.block.tolist() == BLOCKS and profile.totals.proof[0] == "bit for bit"
    assert "got no gradient" not in repr(profile) and not any(profile.table.uncounted), repr(profile)
    args = sys.modules["pretrain_gpt"].get_args()
    if not args.swiglu:  # a plain GPT. Fusion computes its weight gradients out of the dispatcher's sight.
        tokens, width = args.micro_batch_size * args.seq_length, args.hidden_size
        layer = 2 * tokens * width * (4 * width + 2 * args.ffn_hidden_size + 2 * args.seq_length)
        head = 2 * tokens * width * args.padded_vocab_size
        assert args.gradient_accumulation_fusion
        assert profile.table.flops.tolist() == [0, 3 * args.num_layers * layer, 0, 3 * head]


def watched():
    losses = []
    for watching in (nullcontext(), nbpkg.watch("run", at=[1], checks=["profile"])):
        training = job.build()
        with watching:
            losses.append([training.step(lambda _: None) for _ in range(4)])
    distributed.barrier()
    run = nbpkg.load("run")
    assert losses[0] == losses[1] and run.ok and run.table.step.nunique() == 4, repr(run)
    assert run.results[1]["profile"].table.block.tolist() == BLOCKS


CHECKS = {"training peak": training_peak, "blocks and losses": blocks_and_losses, "watched": watched}

if __name__ == "__main__":
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()  # ends with pytest
    folder, *flags = sys.argv[1:]
    job.start(flags, Path(folder, "store"))
    Path(folder, f"{os.environ['RANK']}.json").write_text(json.dumps(run_checks(CHECKS)))
    distributed.barrier()
    sys.stdout.flush()
    os._exit(0)  # gloo's threads can abort a Python that shuts down
