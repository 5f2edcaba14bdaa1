"""VCA and VCAClassifier."""

from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from dpoly.estimators.base import Classifier, Estimator, backend_for
from dpoly.estimators.inputs import training_source
from dpoly.estimators.parameters import public_estimator
from dpoly.jobs.log import announced
from dpoly.jobs.vanishing import fit_vca
from dpoly.models.model import Model
from dpoly.models.readable import readable
from dpoly.monitor.run import Run
from dpoly.vca.settings import Settings


class _VCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    def _fit(self, X: Any, y: Any, weight: Any, groups: Any) -> Self:
        options = self.get_params()
        settings = Settings(seed=self._seed(options.pop("random_state", 0)), **options)
        source = training_source(self, X, y, weight, groups, "classify")
        backend, run = (
            backend_for(X, y, weight, groups),
            Run("vca", type(self).__name__, settings=settings.parameters()),
        )
        with announced(backend, run):
            run.activity = "finding generators"
            model, effort = fit_vca(backend, source, settings, self._task)
            run.result = {**model.result, **effort}
        return self._adopt(model)

    def _adopt(self, model: Model) -> Self:
        bases = model.function.bases
        self.n_generators_ = self._n_features_out = model.function.n_generators
        self.n_nonvanishing_ = bases[0].counts if model.classes is None else [basis.counts for basis in bases]
        degrees = [(t, degree) for basis in bases for t, degree in enumerate(basis.degrees, 1)]
        self.generator_degrees_ = np.array([t for t, degree in degrees for _ in degree.distances], int)
        self.generator_distances_ = np.concatenate([degree.distances for _, degree in degrees])
        self.tol_ = model.result["tol"]
        return super()._adopt(model)

    def _readable(self, minimal: bool, digits: int) -> list[list[str]]:
        check_is_fitted(self)
        function, names = self.model_.function, self.model_.schema.labels()
        return [readable(function, basis, names, minimal, digits) for basis in function.bases]


@public_estimator(Settings, "transform")
class VCA(_VCA):
    """Vanishing Component Analysis: the polynomials that are zero on the rows.

    PARAMETERS

    Attributes
    ----------
    n_nonvanishing_ : the number of non-vanishing polynomials of degree 1, 2, ..., up to the first 0.
    n_generators_, generator_degrees_, generator_distances_ : of the columns of `transform`.
    """

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """In this process, or for dask and zarr input on the current client. y is not used."""
        return self._fit(X, None, sample_weight, None)

    def transform(self, X: Any) -> Any:
        """The generators' values, (n_rows, n_generators_), by rising degree."""
        return self._apply("transform", X)

    def polynomials(self, minimal: bool = True, digits: int = 6) -> list[str]:
        """Generators in the columns' names. With `minimal=False`, one for each column of `transform`."""
        return self._readable(minimal, digits)[0]


@public_estimator(Settings, "classify")
class VCAClassifier(Classifier, _VCA):
    """Generators for each class, and a logistic regression on their absolute values.

    PARAMETERS

    Attributes
    ----------
    tol_ : the tolerance in use.
    n_nonvanishing_ : as for `VCA`, for each class.
    n_generators_, generator_degrees_, generator_distances_ : of the columns of `transform`.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Rows of one of `groups` stay on one side of the validation split."""
        return self._fit(X, y, sample_weight, groups)

    def transform(self, X: Any) -> Any:
        """The generators' absolute values, (n_rows, n_generators_), class after class. Below 1e-6, 0."""
        return self._apply("transform", X)

    def polynomials(self, minimal: bool = True, digits: int = 6) -> dict[Any, list[str]]:
        """As for `VCA`, by class."""
        found = self._readable(minimal, digits)
        return dict(zip(self.classes_.tolist(), found, strict=True))
