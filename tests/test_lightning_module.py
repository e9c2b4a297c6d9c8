"""`torchksos.lightning` through a real Trainer."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import torchksos as ks
from torchksos.lightning import ShapeConstrainedModule


def build_parts():
    encoder = nn.Sequential(nn.Linear(3, 1), nn.Dropout(0.1), nn.Sigmoid())
    head = ks.ShapeConstrainedRegression([ks.Increasing()], domain=ks.Box(0, 1), solver="torch")
    return {"encoder": encoder, "head": head}


def simulate(row_count):
    x = torch.randn(row_count, 3)
    return x, (x[:, 0] - x[:, 1]).tanh() + 0.05 * torch.randn(row_count)


def build_trainer(**options):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    quiet["enable_checkpointing"] = "callbacks" in options
    return lightning.Trainer(accelerator="cpu", **quiet, **options)


@torch.no_grad()
def predict_from_rows(model, x, y, query):
    encoder = model.encoder.eval()
    return model.head(encoder(x), y)(encoder(query))


def test_head_is_fitted_to_exactly_the_training_rows():
    (x, y), model = simulate(100), ShapeConstrainedModule(**build_parts())
    # The sampler holds out 30 rows, and every epoch drops 6 of the others.
    loader = DataLoader(
        TensorDataset(x, y), 32, sampler=SubsetRandomSampler(range(70)), drop_last=True
    )
    trainer = build_trainer(max_epochs=2)
    trainer.fit(model, loader, DataLoader(TensorDataset(x[70:], y[70:]), 16))
    expected = predict_from_rows(model, x[:70], y[:70], x[70:])
    torch.testing.assert_close(model(x[70:]), expected, atol=1e-4, rtol=0)
    expected_loss = (expected - y[70:]).square().mean()
    torch.testing.assert_close(
        trainer.callback_metrics["val_loss"], expected_loss, atol=0, rtol=1e-3
    )


def test_every_checkpoint_predicts_without_the_data_and_resumes(tmp_path):
    (x, y), model = simulate(65), ShapeConstrainedModule(**build_parts())
    loader = DataLoader(TensorDataset(x, y), 32)
    checkpoints = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    build_trainer(max_epochs=1, callbacks=[checkpoints]).fit(model, loader)
    for step in (1, 2, 3):
        path = tmp_path / f"step={step}.ckpt"
        loaded = ShapeConstrainedModule.load_from_checkpoint(
            path, weights_only=True, **build_parts()
        )
        predictions = torch.cat(build_trainer().predict(loaded, DataLoader(x, 40)))
        torch.testing.assert_close(
            predictions, predict_from_rows(loaded, x, y, x), atol=1e-4, rtol=0
        )
    trainer = build_trainer(max_epochs=2)
    trainer.fit(ShapeConstrainedModule(**build_parts()), loader, ckpt_path=path)
    assert trainer.global_step == 6


def test_unfitted_module_names_the_remedy():
    (x, y), model = simulate(20), ShapeConstrainedModule(**build_parts())
    with pytest.raises(RuntimeError, match="fit_head"):
        model(x)
    model.fit_head([(x, y)])
    assert model.encoder.training
    torch.testing.assert_close(model.eval()(x), predict_from_rows(model, x, y, x))
