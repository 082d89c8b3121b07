"""Every operator's kernel on shards, forward and backward, under random strategies."""

import pytest

import shardplan as sp
from tests.engines.plans import random_plan
from tests.importers.torch.torch_expressions import DETAILED, EXPRESSIONS
from tests.models import h100

pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore:.*no rule")]

# Autograd refuses a write to one of several views that were made together.
LINES = [line for line in (EXPRESSIONS + DETAILED).splitlines() if line and "].sub_" not in line]


@pytest.mark.parametrize("number", range(len(LINES)))
@pytest.mark.sample(*range(0, len(LINES), 8))
def test_an_expression(job, number):
    from tests.engines.torch.jobs.training import line_with_gradients

    module, inputs = line_with_gradients(LINES[number])
    graph = sp.from_torch(module, (), inputs)
    plans = [
        random_plan(graph, h100(4), number, mesh=(2, 2)),
        random_plan(graph, h100(4), number, mesh=(4,), target="torch", allow_uneven=True),
    ]
    job.run("training.compare_line", LINES[number], plans)
