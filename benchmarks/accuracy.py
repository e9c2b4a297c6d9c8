"""Test loss and fitting time on public tables, beside pyGAM and monotone LightGBM.

Every model tunes itself on the training rows of `train_test_split(test_size=0.2, random_state=k)`.
"""

import argparse
import contextlib
import io
import time

import joblib
import numpy as np
import pandas as pd
from public_tables import GROUPS
from scipy.stats import gmean
from sklearn import metrics
from sklearn.model_selection import KFold, train_test_split
from timing import print_table

from torchksos import sklearn as estimators

LEAF_COUNTS, MAX_TREES, LEARNING_RATE, EARLY_STOPPING_ROUNDS = (2, 4, 8, 16, 31), 1000, 0.1, 30
METRICS = {
    "squared_error": metrics.mean_squared_error,
    "log_loss": metrics.log_loss,
    "poisson": metrics.mean_poisson_deviance,
}


def fit_torchksos(x, y, signs, loss):
    if loss == "log_loss":
        model = estimators.ShapeConstrainedClassifier(monotonic_cst=signs).fit(x, y)
        return lambda query: model.predict_proba(query)[:, 1], model
    model = estimators.ShapeConstrainedRegressor(monotonic_cst=signs, loss=loss).fit(x, y)
    return model.predict, model


def fit_pygam(x, y, signs, loss):
    """A spline per number and a factor per category, with one smoothing weight by grid search."""
    import pygam

    medians, shapes = x.median(), {1: "monotonic_inc", 0: None, -1: "monotonic_dec"}
    terms = [
        pygam.f(j) if j in x.attrs["categories"] else pygam.s(j, constraints=shapes[sign])
        for j, sign in enumerate(signs)
    ]
    family = {"log_loss": pygam.LogisticGAM, "poisson": pygam.PoissonGAM}.get(loss, pygam.LinearGAM)
    model = family(pygam.terms.TermList(*terms))
    # pyGAM prints its warnings.
    with contextlib.redirect_stdout(io.StringIO()):
        model.gridsearch(x.fillna(medians).to_numpy(), y.to_numpy(), progress=False)
    # It refuses a code outside the training range.
    is_category = np.isin(np.arange(x.shape[1]), x.attrs["categories"])
    lower, upper = x.min().where(is_category, -np.inf), x.max().where(is_category, np.inf)
    return lambda query: model.predict_mu(
        query.fillna(medians).clip(lower, upper, axis=1).to_numpy()
    ), model


def fit_lightgbm(x, y, signs, loss):
    """The numbers of leaves and of trees by 5-fold cross-validation."""
    import lightgbm

    def build_dataset():
        return lightgbm.Dataset(x.to_numpy(), y, categorical_feature=x.attrs["categories"])

    folds, trials = list(KFold(5, shuffle=True, random_state=0).split(x)), []
    for leaf_count in LEAF_COUNTS:
        options = {
            "objective": {"log_loss": "binary", "poisson": "poisson"}.get(loss, "l2"),
            "monotone_constraints": signs,
            "num_leaves": leaf_count,
            "learning_rate": LEARNING_RATE,
            "min_data_in_leaf": 5,
            "num_threads": 1,
            "verbose": -1,
        }
        callbacks = [lightgbm.early_stopping(EARLY_STOPPING_ROUNDS, verbose=False)]
        scores = lightgbm.cv(options, build_dataset(), MAX_TREES, folds, callbacks=callbacks)
        means = next(values for key, values in scores.items() if key.endswith("-mean"))
        trials.append((means[-1], len(means), options))
    _, tree_count, options = min(trials, key=lambda trial: trial[0])
    model = lightgbm.train(options, build_dataset(), tree_count)
    return lambda query: model.predict(query.to_numpy()), model


MODELS = {"torchksos": fit_torchksos, "LightGBM": fit_lightgbm, "pyGAM": fit_pygam}


def encode_levels(x):
    """Integer codes for the peers. `attrs["categories"]` lists the unordered columns."""
    encoded, categories = x.copy(), []
    for index, name in enumerate(x):
        if not pd.api.types.is_numeric_dtype(x[name]):
            levels = x[name].astype("category").cat
            encoded[name] = levels.codes.where(levels.codes >= 0)
            categories += [] if levels.ordered else [index]
    encoded = encoded.astype(float)
    encoded.attrs["categories"] = categories
    return encoded


def evaluate_model(name, table, split):
    """The test loss, the CPU seconds of the fit, and whether the fit is certified."""
    x, y, signs = table.load()
    x = x if name == "torchksos" else encode_levels(x)
    x, x_test, y, y_test = train_test_split(x, y, test_size=0.2, random_state=split)
    start = time.process_time()
    predict, model = MODELS[name](x, y, signs, table.loss)
    seconds = time.process_time() - start
    certified = name == "torchksos" and model.certify().holds
    return METRICS[table.loss](y_test, predict(x_test)), seconds, certified


def compare_models(tables, split_count, evaluate_peer):
    """A row for each table, and one of geometric means."""
    ratios = []
    for table in tables:
        own, trees, splines = (
            np.mean([evaluate(name, table, split) for split in range(split_count)], 0).tolist()
            for name, evaluate in zip(MODELS, (evaluate_model, evaluate_peer, evaluate_peer))
        )
        ratios.append([own[0] / trees[0], own[0] / splines[0], own[1] / trees[1]])
        certified = f"{round(own[2] * split_count)} of {split_count}"
        cells = (f"{ratio:.3f}" for ratio in ratios[-1])
        yield f"{table.package} {table.item}", f"{own[0]:.4g}", *cells, own[1], certified
    yield "geometric mean", "", *(f"{ratio:.3f}" for ratio in gmean(ratios)), "", ""


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=list(GROUPS), default=list(GROUPS))
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--cache", help="a directory that keeps the peers' results between runs")
    arguments = parser.parse_args(argv)
    evaluate_peer = joblib.Memory(arguments.cache, verbose=0).cache(evaluate_model)
    for name in MODELS:
        # The first fit imports the solvers.
        evaluate_model(name, GROUPS["development"][0], 0)
    header = ["table", "test loss", "/ LightGBM", "/ pyGAM", "time / LightGBM", "s", "certified"]
    for group in arguments.groups:
        print_table(group, header, compare_models(GROUPS[group], arguments.splits, evaluate_peer))


if __name__ == "__main__":
    main()
