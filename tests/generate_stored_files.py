"""Writes the files of one release for test_stored.py.

With that release importable: python tests/generate_stored_files.py tests/stored/<version>
"""

import lzma
import pickle
import sys
from pathlib import Path

import joblib
import stored_cases as cases
import torch

import torchksos as ks


def get_verdicts(fit):
    try:
        return [report.status for report in fit.certify()]
    except ks.UnsupportedError:
        return None


def write_files(output_directory):
    torch.manual_seed(0)
    output_directory.mkdir()
    objects, states, expected = {}, {}, {}
    for name, define in cases.REGRESSIONS.items():
        layer, arguments, options = define()
        fit = cases.perturb_parameters(layer)(*arguments, **options).detach()
        query, module = cases.make_query(fit), fit.to_module()
        objects[name] = {"layer": layer, "fit": fit, "module": module, "plan": fit.plan}
        states[name] = {"layer": layer.state_dict(), "module": module.state_dict()}
        expected[name] = {
            "query": query,
            "observed": cases.observe_fit(fit, query),
            "gap": fit.gap,
            "verdicts": get_verdicts(fit),
        }
    for name, define in cases.SQUARES.items():
        layer, arguments = define()
        with torch.no_grad():
            objects[name] = {"layer": layer, "result": cases.perturb_parameters(layer)(*arguments)}
        states[name] = layer.state_dict()
        expected[name] = cases.observe_squares(objects[name]["result"])

    network = cases.make_network()
    objects["network"], objects["channels"] = network, network[1].to_module()
    states["network"], states["channels"] = network.state_dict(), objects["channels"].state_dict()
    expected["network"] = network(cases.X2).detach()
    objects["indexed fit"] = objects["batch"]["fit"][1]
    objects["squares"] = objects["ksos"]["fit"].squares[0]
    objects["certificate"] = objects["default"]["fit"].certify()
    objects["sharded"] = ks.ShardedRegression([ks.Increasing()], ridge=0.1)
    objects["search"] = ks.minimise(lambda x: x.square().sum(), cases.LINE, samples=8, rounds=1)
    layer = cases.Layer([ks.Increasing()])
    objects["tuning"] = ks.tune(layer, cases.X, cases.Y, folds=2, steps=1, progress=False)
    expected["tuning"] = objects["tuning"].history

    estimators = {name: build() for name, build in cases.ESTIMATORS.items()}
    expected["estimators"] = {name: cases.predict_rows(e) for name, e in estimators.items()}
    model = cases.train_calibrator(output_directory / "lightning.ckpt")
    expected["lightning"] = model(cases.X).detach()

    torch.save(states, output_directory / "states.pt")
    torch.save(expected, output_directory / "expected.pt")
    # Compression only keeps the repository small; the test decompresses the file.
    with lzma.open(output_directory / "objects.pt.xz", "wb") as file:
        torch.save(objects, file)
    with (output_directory / "default.pickle").open("wb") as file:
        pickle.dump(objects["default"], file)
    joblib.dump(estimators["regressor"], output_directory / "regressor.joblib")
    joblib.dump(estimators["quantiles"], output_directory / "quantiles.joblib", compress=3)


if __name__ == "__main__":
    write_files(Path(sys.argv[1]))
