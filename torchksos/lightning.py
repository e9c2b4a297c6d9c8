"""A Lightning module for an encoder with a shape-constrained regression as its head."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from lightning import LightningModule
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from torchksos.fits.fitted import FittedFunction
from torchksos.layers.regression import ShapeConstrainedRegression

__all__ = ["ShapeConstrainedModule"]

#: The head's inputs `(N, d)`, and its keyword arguments that the encoder gives.
Encoding = tuple[Tensor, dict[str, Tensor]]


class ShapeConstrainedModule(LightningModule):
    """Trains an encoder through a constrained head, on batches `(x, y)`.

    A training step fits the head to the batch's even rows and scores it on the odd ones. After
    each epoch, and before a validation or a checkpoint, the head is fitted to all training rows of
    all processes. That fit is `predictor`. It is part of the `state_dict`, so a checkpoint
    predicts without the data.

    Args:
        encoder: From a batch's x to the head's inputs `(N, d)`. For a head with `components=K`,
            to a pair: those inputs and the mixture weights `(N, K)`.
        head: The regression layer. It needs `domain=` if its inputs are learned.
        learning_rate: Adam's. Override `configure_optimizers` for anything else.

    Example:
        >>> import torchksos as ks
        >>> encoder = nn.Sequential(nn.Linear(5, 1), nn.Sigmoid())
        >>> head = ks.ShapeConstrainedRegression([ks.Increasing()], domain=ks.Box(0, 1))
        >>> model = ShapeConstrainedModule(encoder, head)
    """

    predictor: FittedFunction | None

    def __init__(
        self, encoder: nn.Module, head: ShapeConstrainedRegression, learning_rate: float = 1e-2
    ) -> None:
        super().__init__()
        self.encoder, self.head, self.learning_rate = encoder, head, learning_rate
        self.predictor = None
        self._is_predictor_stale = False
        self.register_load_state_dict_pre_hook(_restore_predictor)

    def forward(self, x: Any) -> Tensor:
        if self.predictor is None:
            raise RuntimeError(
                "The head has not been fitted: train the module, load a checkpoint, or call "
                "fit_head(batches)."
            )
        inputs, options = self._encode(x)
        return self.predictor(inputs, **options)

    def training_step(self, batch: Sequence[Any]) -> Tensor:
        x, y = batch
        inputs, options = self._encode(x)
        # An epoch's last batch can have a single row.
        support, query = slice(0, None, 2), slice(min(1, len(y) - 1), None, 2)
        fit = self.head(inputs[support], y[support], **_select_rows(options, support))
        loss = self.head.loss(fit(inputs[query], **_select_rows(options, query)), y[query]).mean()
        self._is_predictor_stale = True
        self.log("train_loss", loss, batch_size=len(y), prog_bar=True)
        return loss

    def validation_step(self, batch: Sequence[Any]) -> None:
        # The sanity check runs before the training rows are available.
        if self.predictor is not None or not self.trainer.sanity_checking:
            self._log_loss("val_loss", batch)

    def test_step(self, batch: Sequence[Any]) -> None:
        self._log_loss("test_loss", batch)

    def predict_step(self, batch: Any) -> Tensor:
        return self(batch[0] if isinstance(batch, list | tuple) else batch)

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), self.learning_rate)

    def on_validation_start(self) -> None:
        self._refresh_predictor()

    def on_train_epoch_end(self) -> None:
        self._refresh_predictor()

    def on_train_end(self) -> None:
        # A callback, such as weight averaging, may have changed the encoder after the last step.
        self._is_predictor_stale = True
        self._refresh_predictor()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self._refresh_predictor():
            checkpoint["state_dict"] = self.trainer.strategy.lightning_module_state_dict()

    @torch.no_grad()
    def fit_head(self, batches: Iterable[Sequence[Any]]) -> None:
        """Set `predictor` to the head's fit to all batches `(x, y)`, with the encoder in eval mode.

        Under a distributed trainer every process must call it, with its own batches.
        """
        modes = {module: module.training for module in self.encoder.modules()}
        self.encoder.eval()
        try:
            parts = [self._encode_batch(batch) for batch in batches]
        finally:
            for module, mode in modes.items():
                module.training = mode
        if self._trainer is not None and self.trainer.world_size > 1:
            gathered: list[Any] = [None] * self.trainer.world_size
            torch.distributed.all_gather_object(gathered, parts)
            parts = [part for process_parts in gathered for part in process_parts]
        rows = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        fit = self.head(**{name: tensor.to(self.device) for name, tensor in rows.items()})
        self.predictor, self._is_predictor_stale = fit.to_module(), False

    def _encode(self, x: Any) -> Encoding:
        encoded = self.encoder(x)
        if isinstance(encoded, Tensor):
            return encoded, {}
        inputs, mixture = encoded
        return inputs, {"mixture": mixture}

    def _encode_batch(self, batch: Sequence[Any]) -> dict[str, Tensor]:
        """The head's arguments for one batch, on the CPU."""
        if self._trainer is not None:
            batch = self.trainer.precision_plugin.convert_input(batch)
        x, y = self._apply_batch_transfer_handler(batch, self.device)
        inputs, options = self._encode(x)
        return {name: tensor.cpu() for name, tensor in {"x": inputs, "y": y, **options}.items()}

    def _refresh_predictor(self) -> bool:
        """Fit the head to the training rows if it is missing or stale, and say whether it was."""
        trainer = self.trainer
        is_current = self.predictor is not None and not self._is_predictor_stale
        if is_current or trainer.sanity_checking or trainer.state.fn != TrainerFn.FITTING:
            return False
        # The random stream of the training must not depend on when checkpoints are written.
        with torch.random.fork_rng(devices=[]):
            self.fit_head(_copy_loader(trainer.train_dataloader))
        return True

    def _log_loss(self, name: str, batch: Sequence[Any]) -> None:
        x, y = batch
        loss = self.head.loss(self(x), y).mean()
        self.log(name, loss, batch_size=len(y), prog_bar=True, sync_dist=True)


def _select_rows(tensors: dict[str, Tensor], rows: slice) -> dict[str, Tensor]:
    return {name: tensor[rows] for name, tensor in tensors.items()}


def _copy_loader(loader: Any) -> Iterable[Sequence[Any]]:
    """The loader's rows, its last partial batch included, without disturbing a running epoch."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return loader
    options: dict[str, Any] = {"batch_size": loader.batch_size, "sampler": loader.sampler}
    if loader.batch_size is None and loader.batch_sampler is not None:
        options = {"batch_sampler": loader.batch_sampler}
    return DataLoader(
        loader.dataset, collate_fn=loader.collate_fn, num_workers=loader.num_workers, **options
    )


def _restore_predictor(
    module: ShapeConstrainedModule, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    """A new module has no predictor for `load_state_dict` to fill."""
    path = f"{prefix}predictor."
    if any(key.startswith(path) for key in state):
        module.predictor = FittedFunction.from_state_dict(state, path).to(module.device)
        module._is_predictor_stale = False
