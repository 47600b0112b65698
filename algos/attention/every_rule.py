"""What the algorithms take that serve every problem."""

from dataclasses import replace

from ...opr.attention.forward import SERVING_INPUTS
from ...opr.attention.key_windows import WINDOW_FORMS
from ...opr.attention.scores import FUNCTION_PARAMS
from ...opr.attention.tables import DTABLES, FUNCTION_INPUTS
from ...opr.core.takes import Takes

EVERY_RULE = Takes(
    inputs=(..., *SERVING_INPUTS, *FUNCTION_INPUTS, *WINDOW_FORMS),
    outputs=DTABLES,
    params=(..., *FUNCTION_PARAMS),
    dtypes=(..., "qfloat8"),
)
"""Of FusedAttnForward, its backward pass and AttnWeights."""
EVERY_SOFTMAX_RULE = replace(EVERY_RULE, params=(*EVERY_RULE.params, "windows_by_token"))
EVERY_RULE_AND_SLOTS = replace(EVERY_RULE, inputs=(*EVERY_RULE.inputs, "key_slots"), outputs=("max_logits",))
