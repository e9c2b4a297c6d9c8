"""Estimators for scikit-learn, which tune themselves."""

from torchksos.sklearn.encoding import TableEncoder
from torchksos.sklearn.estimators import (
    ShapeConstrainedClassifier,
    ShapeConstrainedQuantileRegressor,
    ShapeConstrainedRegressor,
)
from torchksos.storage.records import register_type

__all__ = [
    "ShapeConstrainedClassifier",
    "ShapeConstrainedQuantileRegressor",
    "ShapeConstrainedRegressor",
]

for _name in __all__:
    register_type(globals()[_name], build=False, attributes=None)
register_type(TableEncoder)
