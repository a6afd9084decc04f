"""The iterator under transformers' Trainer, with accumulation. Run it again to go on.

torchrun --nproc-per-node 2 examples/transformers_loop.py task.data=PHOTOS \
    'optimization.update_freq=[2]'
"""

import gc
from pathlib import Path

import torch
from classifier import build_classifier, load_config, show
from transformers import TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

import taskdata
from taskdata_hf.trainer import Trainer


class Classifier(torch.nn.Module):
    """As transformers' models do, it gives its batch's mean loss. The trainer weighs that."""

    def __init__(self):
        super().__init__()
        self.model = build_classifier(task)

    def forward(self, source, labels, id, filler):
        if not filler:
            show(id, arguments.process_index)
        return {"loss": torch.nn.functional.cross_entropy(self.model(source), labels)}


cfg = load_config()
task = taskdata.setup_task(cfg)
task.load_dataset("train")
batches = task.get_batch_iterator(task.dataset("train"))

folder = Path(cfg.checkpoint.save_dir, "transformers")
arguments = TrainingArguments(
    str(folder),
    use_cpu=True,
    max_steps=cfg.optimization.max_update,
    gradient_accumulation_steps=batches.update_freq,  # These two must be equal.
    lr_scheduler_type="constant",
    max_grad_norm=0,
    save_total_limit=1,
    disable_tqdm=True,
)
model = Classifier()
optimizer = torch.optim.AdamW(model.parameters(), cfg.optimization.lr[0])
trainer = Trainer(model, arguments, train_dataset=batches, optimizers=(optimizer, None))
trainer.train(resume_from_checkpoint=get_last_checkpoint(folder) if folder.exists() else None)

accelerator = trainer.accelerator
accelerator.free_memory()
del trainer  # DDP must go before its process group does, or the exit can hang.
gc.collect()
accelerator.end_training()
