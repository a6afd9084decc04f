"""A plain PyTorch loop with accumulation, on any number of ranks. Run it again to go on.

torchrun --nproc-per-node 2 examples/own_loop.py task.data=PHOTOS 'optimization.update_freq=[2]'
"""

import gc
import os
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from classifier import build_classifier, load_config, summed_loss
from torch.nn.parallel import DistributedDataParallel

import taskdata

cfg = load_config()
dist.init_process_group("gloo")
task = taskdata.setup_task(cfg)
task.load_dataset("train")
batches = task.get_batch_iterator(task.dataset("train"))  # Shards come from torch.distributed.

model = DistributedDataParallel(build_classifier(task))
optimizer = torch.optim.AdamW(model.parameters(), cfg.optimization.lr[0])
batches.check_accumulation(optimizer)

checkpoint, update = Path(cfg.checkpoint.save_dir, "own_loop.pt"), 0
if checkpoint.exists():
    saved = torch.load(checkpoint, weights_only=True)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    batches.load_state_dict(saved["batches"])
    update = saved["update"]

while update < cfg.optimization.max_update:
    count = torch.zeros(())
    for batch in batches:
        with nullcontext() if batch["ends_update"] else model.no_sync():
            loss, samples = summed_loss(model, batch, dist.get_rank())
            loss.backward()
        count += samples
        if not batch["ends_update"]:
            continue
        # DDP averaged the ranks' sums. Make that a mean over all of the update's samples.
        dist.all_reduce(count)
        for weight in model.parameters():
            weight.grad *= dist.get_world_size() / count
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        count.zero_()
        update += 1
        if update == cfg.optimization.max_update:
            break

if dist.get_rank() == 0:  # The iterator's state is the same on every rank.
    checkpoint.parent.mkdir(parents=True, exist_ok=True)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "update": update}
    torch.save({**state, "batches": batches.state_dict()}, f"{checkpoint}.draft")
    os.replace(f"{checkpoint}.draft", checkpoint)
batches.close()
del model  # DDP must go before its process group does, or the exit can hang.
gc.collect()
dist.destroy_process_group()
