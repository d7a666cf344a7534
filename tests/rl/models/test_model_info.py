import json

from rl.models.model_info import fingerprint
from support.runs import ROOT

STORED = ROOT / "tests/stored/format-1"


def test_a_model_has_the_fingerprint_that_an_earlier_release_stored_for_it():
    manifest = json.loads((STORED / "rl-run/checkpoints/step_2/checkpoint.json").read_bytes())
    assert fingerprint(STORED / "model") == manifest["base"]["fingerprint"]
