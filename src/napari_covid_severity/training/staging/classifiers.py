"""The paper's six classifiers, and their export to ONNX."""

import warnings
from functools import partial
from pathlib import Path

import onnx
from skl2onnx import convert_sklearn
from skl2onnx.common.data_types import FloatTensorType
from sklearn.base import ClassifierMixin
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import AdaBoostClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from ...staging.classifier import INPUT
from .inception import InceptionClassifier

DEEP_FEATURES = 1000
_DEEP_COMPONENTS, _DEEP_WEIGHT = 64, 0.25
_OPSET = 18


def build_classifiers(seed: int) -> dict[str, ClassifierMixin]:
    """Return the unfitted classifiers by name, with the random `seed`."""
    tree = DecisionTreeClassifier(max_depth=3, max_features="sqrt")
    return {
        "linear SVM": SVC(kernel="linear", C=0.003),
        "cubic SVM": SVC(kernel="poly", degree=3, coef0=1, C=0.3),
        "KNN": KNeighborsClassifier(10),
        "LDA": LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.1),
        "AdaBoost": AdaBoostClassifier(
            tree, n_estimators=100, learning_rate=0.3, random_state=seed
        ),
        "modified Inception": InceptionClassifier(seed),
    }


def build_pipeline(
    classifier: ClassifierMixin, feature_count: int, sample_count: int, seed: int
) -> Pipeline:
    """Prepend standardisation, and a PCA that keeps the deep features from dominating.

    Args:
        classifier: Final estimator.
        feature_count: Number of input columns: the deep features, then any texture features.
        sample_count: Size of the smallest training fold, which bounds the PCA's components.
        seed: Random seed of the PCA.
    """
    components = PCA(min(_DEEP_COMPONENTS, sample_count), random_state=seed)
    columns = list(range(feature_count))
    transformers = [("deep", make_pipeline(StandardScaler(), components), columns[:DEEP_FEATURES])]
    if feature_count > DEEP_FEATURES:
        transformers.append(("texture", StandardScaler(), columns[DEEP_FEATURES:]))
    weights = {"deep": _DEEP_WEIGHT, "texture": 1.0}
    weights = {name: weights[name] for name, *_ in transformers}
    return make_pipeline(ColumnTransformer(transformers, transformer_weights=weights), classifier)


def write_classifier(path: Path, pipeline: Pipeline, metadata: dict[str, str]) -> None:
    """Write the fitted `pipeline` to the ONNX file `path`, with `metadata` as its properties."""
    inputs = [(INPUT, FloatTensorType([None, pipeline.n_features_in_]))]
    convert = partial(convert_sklearn, name="staging", initial_types=inputs, target_opset=_OPSET)
    scaling, classifier = pipeline
    if isinstance(classifier, InceptionClassifier):
        scaling_model, classifier_model = convert(scaling), classifier.to_onnx(_OPSET)
        scaling_model.ir_version = classifier_model.ir_version
        for entry in scaling_model.opset_import:  # skl2onnx declares the oldest sufficient opset
            entry.version = entry.version if entry.domain else _OPSET
        io_map = [(scaling_model.graph.output[0].name, classifier_model.graph.input[0].name)]
        model = onnx.compose.merge_models(scaling_model, classifier_model, io_map)
    else:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            model = convert(pipeline, options={"zipmap": False})
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path)
