"""The iterator under Lightning, with accumulation. Run it again to go on.

torchrun --nproc-per-node 2 examples/lightning_loop.py task.data=PHOTOS \
    'optimization.update_freq=[2]'
"""

import os
from pathlib import Path

import lightning
import torch
from classifier import build_classifier, load_config, summed_loss
from lightning.pytorch.callbacks import ModelCheckpoint

import taskdata


class Data(lightning.LightningDataModule):
    """Restores the iterator before Lightning asks for its length, which depends on the epoch."""

    def __init__(self, batches):
        super().__init__()
        self.batches = batches

    def train_dataloader(self):
        return self.batches  # It is no DataLoader, so Lightning does not shard it again.

    def state_dict(self):
        return self.batches.state_dict()

    def load_state_dict(self, state):
        self.batches.load_state_dict(state)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = build_classifier(task)
        self.count = 0

    def training_step(self, batch):
        loss, samples = summed_loss(self.model, batch, self.global_rank)
        self.count += samples
        return loss

    def on_before_optimizer_step(self, optimizer):
        # Lightning averaged the sums over ranks and steps. Make that a mean over the samples.
        count = self.all_gather(torch.tensor(self.count)).sum()
        for weight in self.parameters():
            weight.grad *= self.trainer.world_size * self.trainer.accumulate_grad_batches / count
        self.count = 0

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), cfg.optimization.lr[0])
        batches.check_accumulation(optimizer)
        return optimizer


cfg = load_config()
task = taskdata.setup_task(cfg)
task.load_dataset("train")
batches = task.get_batch_iterator(task.dataset("train"))  # It follows Lightning's ranks.

checkpoint = Path(cfg.checkpoint.save_dir, "lightning.ckpt")
saver = ModelCheckpoint(
    checkpoint.parent, checkpoint.stem, every_n_train_steps=1, enable_version_counter=False
)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
    max_steps=cfg.optimization.max_update,
    accumulate_grad_batches=batches.update_freq,  # These two must be equal.
    reload_dataloaders_every_n_epochs=1,  # Epochs can differ in length.
    callbacks=[saver],
    logger=False,
    enable_progress_bar=False,
)
with batches:
    resume_from = checkpoint if checkpoint.exists() else None
    trainer.fit(Classifier(), Data(batches), ckpt_path=resume_from, weights_only=True)
