"""The facts that a report needs to describe a model in words: its link, outputs, row weights and constraints."""

from typing import Any

from dpoly.models.model import Model


def model_terms(model: Model, is_weighted: bool) -> dict[str, Any]:
    """The JSON description of the model that `web/terms.js` turns into the report's wording.

    `link` is "log", "logit", "softmax", "identity", or "score" for a classifier without probabilities. An
    output's `position` selects its colour and line style in the charts. For a class it is the index among all
    classes.
    """
    schema, parameters, names = model.schema, model.parameters, list(map(str, model.output_names))
    targets = list(schema.targets or ())
    if model.task == "regress" and len(model.quantiles) < 2 and len(targets) != len(names):
        names = ["target"] if len(names) == 1 else [f"target {name}" for name in names]
    first = len(model.classes) - len(names) if model.classes is not None else 0
    return {
        "task": model.task,
        "loss": model.loss,
        "link": _link(model),
        "target": targets[0] if len(targets) == 1 else "target",
        "outputs": [{"name": name, "position": first + k} for k, name in enumerate(names)],
        "quantiles": model.quantiles,
        "is_weighted": is_weighted,
        "exposure": _column_of(model, "exposure"),
        "weight": _column_of(model, "weight"),
        "offset": None if schema.offset_place is None else schema.all_columns[schema.offset_place].name,
        "has_floor": model.floor is not None and bool((model.floor == 0).any()),
        "has_class_weights": parameters["class_weight"] is not None,
        "monotone": parameters["monotonic_cst"] or [],
        "pairs": parameters["interaction_cst"] if isinstance(parameters["interaction_cst"], list) else None,
        "bands": parameters["bands"] or [],
    }


def _link(model: Model) -> str:
    if model.task == "regress":
        return "log" if model.loss_function and model.loss_function.has_log_link else "identity"
    if not model.has_probabilities:
        return "score"
    return "softmax" if model.task == "classify" and model.function.n_outputs > 1 else "logit"


def _column_of(model: Model, role: str) -> str | None:
    """The name of the column with this role, such as "weight", or None if there is no such column.

    If the column has no name, the role is returned as its name.
    """
    names = model.schema.names_in_role(role)
    return names[0] or role if names else None
