"""The estimators of Vanishing Component Analysis, `VCA` and `VCAClassifier`."""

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
    """The fitting code and the fitted attributes that `VCA` and `VCAClassifier` share."""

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
        """Return the generators as text, in one list for each class, or in a single list for plain VCA."""
        check_is_fitted(self)
        function, names = self.model_.function, self.model_.schema.labels()
        return [readable(function, basis, names, minimal, digits) for basis in function.bases]


@public_estimator(Settings, "transform")
class VCA(_VCA):
    """Vanishing Component Analysis, which finds the polynomials that are zero on the rows.

    These polynomials, the *generators*, are the equations of the curve or surface on which the rows lie. They
    are found one degree at a time, among the products of the non-vanishing polynomials of lower degree, which
    are the *candidates*. A degree may have up to 3,500 candidates, and X up to 4,096 features.

    PARAMETERS

    Attributes
    ----------
    n_nonvanishing_ : list of int
        The number of non-vanishing polynomials of degree 1, 2, ..., up to the first degree that has none.
    n_generators_ : int
        The number of generators, which is the number of columns of `transform`.
    generator_degrees_ : ndarray of shape (n_generators_,)
        The degree of each generator.
    generator_distances_ : ndarray of shape (n_generators_,)
        For each generator, about the root mean square distance from its zero set of the rows that it was fitted
        on, in the units of `tol`.
    tol_ : float
        The tolerance that the fit used.
    n_features_in_ : int
        The number of columns of X.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The names of the columns of X. It exists only if they had names.
    model_ : dpoly.models.model.Model
        The fitted model, which `save` writes. Its interface is internal.

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> from dpoly import VCA
    >>> t = np.linspace(0, 6, 100)
    >>> model = VCA(max_degree=4).fit(pd.DataFrame({"x": np.cos(t), "y": np.sin(t)}))
    >>> model.n_nonvanishing_
    [2, 2, 2, 2]
    >>> model.polynomials()
    ['x² + y² − 1']
    """

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Find the polynomials that vanish on the rows.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_columns)
            The training rows. A missing number is replaced by its column's mean. Dask and zarr input is fitted
            on the current `distributed.Client` if there is one, and any other input in this process.
        y : None
            Ignored. It is accepted so that the estimator works in a pipeline.
        sample_weight : array-like of shape (n_rows,), default=None
            The weight of each row.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit(X, None, sample_weight, None)

    def transform(self, X: Any) -> Any:
        """Evaluate every generator on each row. The generators include multiples of those of lower degree.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_columns)
            Rows with the columns that `fit` was given, in any container that `fit` accepts.

        Returns
        -------
        ndarray of shape (n_rows, n_generators_)
            The generators' values, by rising degree. For dask input, the result is a lazy dask array.
        """
        return self._apply("transform", X)

    def polynomials(self, minimal: bool = True, digits: int = 6) -> list[str]:
        """Write the generators as text, in terms of the columns' names.

        Parameters
        ----------
        minimal : bool, default=True
            Whether to leave out the generators that follow from those of lower degree. With False, there is one
            polynomial for each column of `transform`.
        digits : int, default=6
            The number of significant digits of the coefficients. Terms of lower degree get more if the data
            lies far from the origin.

        Returns
        -------
        list of str
            The polynomials by rising degree, such as `"x² + y² − 1"`.

        Raises
        ------
        DpolyError
            If a polynomial could have over 2,000 terms.
        """
        return self._readable(minimal, digits)[0]


@public_estimator(Settings, "classify")
class VCAClassifier(Classifier, _VCA):
    """A classifier that runs Vanishing Component Analysis on each class.

    It finds the polynomials that vanish on each class (its *generators*), and fits a logistic regression to
    their absolute values. With `tol="auto"` it halves the tolerance from 0.4 for as long as validation improves.
    With C classes, a degree may have up to 3,500/√C candidate polynomials for each class.

    PARAMETERS

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    n_nonvanishing_ : list of list of int
        For each class, the number of non-vanishing polynomials of degree 1, 2, ...
    n_generators_ : int
        The number of generators, which is the number of columns of `transform`.
    generator_degrees_ : ndarray of shape (n_generators_,)
        The degree of each generator.
    generator_distances_ : ndarray of shape (n_generators_,)
        For each generator, about the root mean square distance from its zero set of the rows that it was fitted
        on, in the units of `tol`.
    tol_ : float
        The tolerance that the fit used.
    n_features_in_ : int
        The number of columns of X.
    feature_names_in_ : ndarray of shape (n_features_in_,)
        The names of the columns of X. It exists only if they had names.
    model_ : dpoly.models.model.Model
        The fitted model, which `save` writes. Its interface is internal.

    Examples
    --------
    >>> from sklearn.datasets import make_circles
    >>> from dpoly import VCAClassifier
    >>> X, y = make_circles(200, factor=0.5, random_state=0)
    >>> VCAClassifier(max_degree=2).fit(X, y).score(X, y)
    1.0
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Find the generators of each class, and fit the logistic regression.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_columns)
            The training rows. A missing number is replaced by its column's mean. Dask and zarr input is fitted
            on the current `distributed.Client` if there is one, and any other input in this process.
        y : array-like of shape (n_rows,)
            The class labels.
        sample_weight : array-like of shape (n_rows,), default=None
            The weight of each row.
        groups : array-like of shape (n_rows,), default=None
            A group label for each row. The rows of a group stay on one side of the validation split.

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit(X, y, sample_weight, groups)

    def transform(self, X: Any) -> Any:
        """Compute the generators' absolute values, which are the features of the logistic regression.

        Parameters
        ----------
        X : array-like, sparse matrix or frame of shape (n_rows, n_columns)
            Rows with the columns that `fit` was given, in any container that `fit` accepts.

        Returns
        -------
        ndarray of shape (n_rows, n_generators_)
            The absolute values, ordered by class and then by degree. Values below 1e-6 are set to 0.
            For dask input, the result is a lazy dask array.
        """
        return self._apply("transform", X)

    def polynomials(self, minimal: bool = True, digits: int = 6) -> dict[Any, list[str]]:
        """Write each class's generators as text, in terms of the columns' names.

        Parameters
        ----------
        minimal : bool, default=True
            Whether to leave out the generators that follow from those of lower degree. With False, there is one
            polynomial for each column of `transform`.
        digits : int, default=6
            The number of significant digits of the coefficients. Terms of lower degree get more if the data
            lies far from the origin.

        Returns
        -------
        dict
            For each class label, the list of its polynomials by rising degree.

        Raises
        ------
        DpolyError
            If a polynomial could have over 2,000 terms.
        """
        found = self._readable(minimal, digits)
        return dict(zip(self.classes_.tolist(), found, strict=True))
