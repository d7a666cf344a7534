"""The [gepa] table says how `rl gepa` searches for a better system prompt."""

from pydantic import Field

from rl_core.config.algorithms import EndpointClient
from rl_core.config.section import Count, Section, Text


class Gepa(Section):
    reflection_model: Text | None = None
    """The model that rewrites the prompt: a name in endpoints.toml, or its name at [gepa.reflection_client].
    Unset: the model itself."""
    max_calls: Count = 500
    """The search ends once it has sampled this many rollouts."""
    num_train: Count = 100
    """The number of training examples that the reflection model may be shown, in each environment."""
    num_val: Count = 50
    """The number of other training examples on which the prompts compete, in each environment."""
    num_test: Count = 200
    """The number of examples that the search never sees, on which the first and the best prompt are scored."""
    minibatch_size: Count = 3
    """The number of rollouts that the reflection model is shown at a time."""
    reflection_max_tokens: int = Field(4096, ge=16)
    """The most tokens in one reply of the reflection model."""
    client: EndpointClient | None = None
    reflection_client: EndpointClient | None = None
