"""The [sft] table says what `rl sft` trains on, and how it validates."""

from pydantic import Field

from rl_core.config.section import Count, Section, Text


class Sft(Section):
    data: Text
    """The data for `rl sft`: a CSV, JSON, Parquet or Excel file, a Hub dataset, or the folder of a run or an eval."""
    encoding: Text | None = None
    """The encoding of a text file, such as "cp1252". Unset: UTF-8, or what its byte order mark says."""
    subset: Text | None = None
    """The subset of a Hub dataset that has several, or the sheet of a workbook."""
    split: Text = "train"
    """The split of a Hub dataset."""
    prompt_column: Text | None = None
    """The column with the prompt, or with the whole chat. Unset: a column with a usual name."""
    prompt_template: Text | None = None
    """A template that builds the prompt from the columns that it names in braces, such as "{title}: {review}"."""
    completion_column: Text | None = None
    """The column with the reply. Unset: a column with a usual name."""
    image_column: Text | None = None
    """The column with the prompt's images. Unset: a column with a usual name, if the model sees images."""
    min_reward: float | None = None
    """From a run, take the rollouts with at least this reward (rejection sampling). Unset: the best quarter."""
    validation_examples: int = Field(200, ge=0, le=100_000)
    """The validation loss is measured on at most this many held-out examples. 0: on none, and nothing is held out."""
    held_out_fraction: float = Field(0.1, ge=0, lt=1)
    """The share of the rows that is never trained on. The `dataset` environment holds out the same rows."""
    validation_interval: Count = 25
    """The number of steps between validations."""
