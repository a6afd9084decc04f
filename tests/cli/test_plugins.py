import json
import re
import sys

import taskdata
from tests.support.commands import Job


def test_plugins_lists_each_component_with_its_provider():
    command = [sys.executable, "-m", "taskdata", "plugins"]
    assert re.search(r"^sampler +length +taskdata ", Job(command).finish().succeeded(), re.M)
    listed = json.loads(Job([*command, "--json"]).finish().succeeded())
    own = {"kind": "model", "name": "masked_lm", "provider": "taskdata"}
    assert {**own, "version": taskdata.__version__} in listed
    assert len({entry["kind"] for entry in listed}) == 8
