"""Writing the report of a finished fit, as one self-contained HTML file."""

from dpoly.files import Location, write_file
from dpoly.models.model import Model
from dpoly.monitor.comparison import comparison_figures
from dpoly.monitor.effects import effects_figures, has_effects
from dpoly.monitor.evidence import Evidence
from dpoly.monitor.page import render
from dpoly.monitor.run import Run
from dpoly.monitor.terms import model_terms
from dpoly.monitor.validation import validation_figures
from dpoly.scores.breakdown import Breakdown


def write_page(
    location: Location,
    run: Run,
    model: Model,
    found: Breakdown | None,
    validation_rows: int | None,
    evidence: Evidence,
    overwrite: bool,
) -> None:
    """Writes the HTML report to `location`.

    `found` has the validation scores. `validation_rows` is the total number of validation rows, of which
    those scores may cover only a sample.
    """
    figures = run.figures() | {
        "status": "finished",
        "state": "finished",
        "terms": model_terms(model, evidence.is_weighted),
        "breakdown": found and validation_figures(model, found) | {"total": validation_rows},
        "comparison": comparison_figures(model, evidence),
        "effects": effects_figures(model, evidence) if has_effects(model) else None,
    }
    write_file(location, render(figures).encode(), overwrite)
