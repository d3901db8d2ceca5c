import pytest
from torch import nn

from fedplat.clients.algorithms.fedprox import Proximal
from fedplat.clients.engines.base import OwnValues
from fedplat.clients.engines.batched.engine import BatchedEngine
from fedplat.clients.engines.sequential import SequentialEngine
from tests.engines import NATIVE, PORTABLE, work_of
from tests.helpers import clients_of, local_training


@pytest.mark.parametrize("tuning", [None, PORTABLE, NATIVE])
def test_own_values_that_overflow_in_the_last_step_make_the_loss_nan(tuning):
    module = nn.Sequential(nn.Linear(4, 3))
    local, cost = local_training(module, [(1e3 * inputs, labels) for inputs, labels in clients_of([9, 9])])
    engine = BatchedEngine(local, cost, tuning) if tuning else SequentialEngine(local)
    own = OwnValues(dict.fromkeys((0, 1), module.state_dict()), algorithm=Proximal(mu=0))
    chunks = engine.train(work_of([(9, 9, 1, 0.1), (9, 9, 1, 1e38)]), local.layout.read(module), own=own)
    assert [is_nan for chunk in chunks for is_nan in chunk.losses.isnan().tolist()] == [False, True]
