"""The iterator under Accelerate, with accumulation. Run it again to go on.

torchrun --nproc-per-node 2 examples/accelerate_loop.py task.data=PHOTOS \
    'optimization.update_freq=[2]'
"""

from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from classifier import build_classifier, load_config, summed_loss

import taskdata


class Progress:
    update = 0

    def state_dict(self):
        return {"update": self.update}

    def load_state_dict(self, state):
        self.update = state["update"]


cfg = load_config()
(update_freq,) = cfg.optimization.update_freq
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=update_freq)  # Must be equal.
task = taskdata.setup_task(cfg)
task.load_dataset("train")
batches = task.get_batch_iterator(task.dataset("train"))  # Already sharded: it needs no prepare.

model = build_classifier(task)
optimizer = torch.optim.AdamW(model.parameters(), cfg.optimization.lr[0])
model, optimizer = accelerator.prepare(model, optimizer)
batches.check_accumulation(optimizer)

progress, checkpoint = Progress(), Path(cfg.checkpoint.save_dir, "accelerate")
accelerator.register_for_checkpointing(batches, progress)
if checkpoint.exists():
    accelerator.load_state(checkpoint)

count = torch.zeros((), device=accelerator.device)
while progress.update < cfg.optimization.max_update:
    for batch in batches:
        with accelerator.accumulate(model):
            batch = send_to_device(batch, accelerator.device)
            loss, samples = summed_loss(model, batch, accelerator.process_index)
            accelerator.backward(loss)
            count += samples
            if accelerator.sync_gradients:
                # The sums were averaged over ranks and steps. Make that a mean over the samples.
                scale = accelerator.num_processes * update_freq / accelerator.reduce(count, "sum")
                for weight in model.parameters():
                    weight.grad *= scale
                count.zero_()
                progress.update += 1
            optimizer.step()
            optimizer.zero_grad()
        if progress.update == cfg.optimization.max_update:
            break

accelerator.save_state(checkpoint)
batches.close()
del model  # DDP must go before its process group does, or the exit can hang.
accelerator.free_memory()
accelerator.end_training()
