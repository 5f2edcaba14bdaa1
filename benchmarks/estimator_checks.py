"""scikit-learn's estimator checks with the default settings. The tests run them with cheaper settings.

python benchmarks/estimator_checks.py
"""

from collections import Counter

from sklearn.utils.estimator_checks import check_estimator

from dpoly import GECOClassifier, GECORegressor

if __name__ == "__main__":
    for estimator in (GECOClassifier(), GECORegressor()):
        print(estimator, dict(Counter(result["status"] for result in check_estimator(estimator))))
