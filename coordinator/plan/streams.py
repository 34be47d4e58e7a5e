"""What a model that streams is sent, and what it gives."""

import itertools
from dataclasses import dataclass

from tritune.coordinator.config.options import Options
from tritune.coordinator.config.options.models import USUAL_INPUT_LENGTH, USUAL_OUTPUT_LENGTH
from tritune.coordinator.plan.inputs import Inputs


@dataclass(frozen=True)
class Stream:
    has_prompt: bool  # Prompts are written for it, so that their length is a part of the load.
    has_output_length: bool
    has_tokens: bool

    def lengths(self, options: Options, inputs: Inputs) -> list[tuple[int, int]]:
        """Returns the lengths of input and output to measure. 0 is one that the user's requests have of their own."""
        makes_prompts = self.has_prompt and not (
            inputs.prompts and all(row.has_prompt or row.input_length for row in inputs.prompts)
        )
        sets_length = self.has_output_length and not (
            inputs.prompts and all(row.output_length for row in inputs.prompts)
        )
        of_prompts = options.input_length or (USUAL_INPUT_LENGTH,) if makes_prompts else (0,)
        of_answers = options.output_length or (USUAL_OUTPUT_LENGTH,) if sets_length else (0,)
        return list(itertools.product(of_prompts, of_answers))
