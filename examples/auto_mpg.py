"""Fuel economy that provably falls with a car's displacement, horsepower and weight.

The data are the 392 complete rows of Auto MPG (StatLib, 1983), as vega_datasets ships them.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from sklearn.metrics import mean_squared_error
from sklearn.model_selection import train_test_split
from vega_datasets import local_data

from torchksos.sklearn import ShapeConstrainedRegressor

DECREASING_COLUMNS = ["Displacement", "Horsepower", "Weight_in_lbs"]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", default="auto_mpg.png", help="where to save the plot")
    parser.add_argument("--seed", type=int, default=0, help="it decides the test rows")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args(argv)

    cars = local_data.cars().dropna()
    cars = cars.assign(Year=cars["Year"].dt.year)
    table, mpg = cars.drop(columns=["Name", "Miles_per_Gallon"]), cars["Miles_per_Gallon"]
    x, x_test, y, y_test = train_test_split(table, mpg, test_size=0.2, random_state=args.seed)

    shapes = dict.fromkeys(DECREASING_COLUMNS, "decreasing")
    model = ShapeConstrainedRegressor(shapes, device=args.device)
    error = mean_squared_error(y_test, model.fit(x, y).predict(x_test))
    print(f"{model.summary()}\nTest MSE: {error:.2f}")
    plot_curves(model, x, y, x_test, args.output)
    print(f"Saved {args.output}")
    return model, error


def plot_curves(model, x, y, cars, path):
    """What each test car would do if one of its inputs changed."""
    figure, panels = plt.subplots(1, 3, figsize=(11, 3.8), sharey=True, layout="constrained")
    for panel, column in zip(panels, DECREASING_COLUMNS):
        grid = np.linspace(x[column].min(), x[column].max(), 100)
        lines = cars.loc[cars.index.repeat(len(grid))].assign(**{column: np.tile(grid, len(cars))})
        curves = model.predict(lines).reshape(len(cars), -1)
        panel.scatter(x[column], y, s=8, color="0.7", label="training cars")
        first, *_ = panel.plot(grid, curves.T, color="C0", alpha=0.25, linewidth=0.8)
        first.set_label("a test car, other inputs fixed")
        panel.plot(grid, curves.mean(0), color="C1", linewidth=2.5, label="their mean")
        panel.set_xlabel(column.replace("_", " "))
    panels[0].set_ylabel("miles per gallon")
    panels[-1].legend(loc="upper right")
    figure.suptitle("Auto MPG: every curve is proved never to rise")
    figure.savefig(path, dpi=120)
    plt.close(figure)


if __name__ == "__main__":
    main()
