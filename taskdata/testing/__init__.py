"""The conformance suite. Each check raises an `AssertionError` that says what is wrong.

The checks need no test framework. They read all the data several times, so give them little.
"""

from taskdata.testing.datasets import check_dataset
from taskdata.testing.samplers import check_sampler
from taskdata.testing.storage import check_storage
from taskdata.testing.tasks import check_task

__all__ = ["check_dataset", "check_sampler", "check_storage", "check_task"]
