"""How a site scores with a model that another study trained. It takes settings and weights, and no code."""

import json

from fedward.errors import FedwardError, Refusal
from fedward.study.inputs import input_differences, outcome_differences, scoring_study
from fedward.study.load import parse_study
from fedward.study.schema import Study

# In a validation's folder: what the server said of the model as the run opened.
ADOPTED = "adopted.json"


def adopted(study: Study, given: str) -> Study:
    """The approved `study`, with the network and the scaling of the model's."""
    try:
        trained = parse_study(json.loads(given)["study"], "The model")
    except (FedwardError, ValueError, LookupError, AttributeError):
        raise Refusal("This site cannot read the settings of that model.") from None
    if input_differences(study, trained) or outcome_differences(study, trained):
        raise Refusal("That model has other inputs or another outcome than the approved study.")
    return scoring_study(study, trained)
