"""The command line, the checkpoints and the training loop that the Lightning scripts share."""

import argparse
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, TensorDataset


class Learner(L.LightningModule):
    """A model that Adam trains on its `compute_loss(*batch)`."""

    learning_rate = 1e-2
    #: The factor on the learning rate after each epoch.
    decay = 0.9

    def training_step(self, batch):
        loss = self.compute_loss(*batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        self.log("validation", self.compute_loss(*batch), prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        optimiser = torch.optim.Adam(self.parameters(), self.learning_rate)
        return [optimiser], [torch.optim.lr_scheduler.ExponentialLR(optimiser, self.decay)]


def parse_arguments(argv, name, description, *, epochs, size, batch_size):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--solver", default="auto", choices=["auto", "torch", "cvxpylayers"], help="the solver")
    add("--epochs", type=int, default=epochs, help="in all, with those of a resumed run")
    add("--size", type=int, default=size, help="the number of training samples")
    add("--batch-size", type=int, default=batch_size, help="samples per step and process")
    add("--seed", type=int, default=0, help="of the data and the first weights")
    add("--device", default="auto", choices=["auto", "cpu", "cuda"], help="auto: CUDA if there is")
    add("--processes", type=int, default=1, help="more than one train with DDP")
    add("--checkpoints", type=Path, default=Path("lightning_logs", name), help="their directory")
    add("--resume", action="store_true", help="go on from the last checkpoint there")
    add("--output", default=f"{name}.png", help="the picture")
    arguments = parser.parse_args(argv)
    torch.manual_seed(arguments.seed)
    return arguments


def train_model(model, name, training, validation, arguments):
    """Fit the model to tuples of tensors. The result says whether this process should report."""
    directory = arguments.checkpoints / name
    automatic = "cuda" if torch.cuda.is_available() else "cpu"
    trainer = L.Trainer(
        accelerator=automatic if arguments.device == "auto" else arguments.device,
        devices=arguments.processes,
        max_epochs=arguments.epochs,
        callbacks=[ModelCheckpoint(directory, "last", enable_version_counter=False)],
        logger=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )
    loaders = [DataLoader(TensorDataset(*d), arguments.batch_size) for d in (training, validation)]
    resumed = directory / "last.ckpt" if arguments.resume else None
    trainer.fit(model, *loaders, ckpt_path=resumed, weights_only=True)
    return trainer.is_global_zero
