"""What the planner picks for a partly frozen model on little memory trains as it does on plenty."""

import pytest

import jobs
from test_offload import JITTER, device_budget_range

pytestmark = pytest.mark.usefixtures("shardfit")


@pytest.mark.parametrize(("trained_layers", "slack"), [(9, 1), (10, 0.5)])
def test_only_layers_with_a_backward_save_their_inputs(make_job, trained_layers, slack):
    keys = {"finetuning_type": "freeze", "freeze_trainable_layers": trained_layers, "overwrite_output_dir": True}
    job = make_job("deep", ranks=2, stage=3, max_steps=3, **keys)
    job.train()
    losses, weights = job.logged("loss"), job.weights()

    least, resident = device_budget_range(job)
    job.train("--device-memory", int(least + slack * (resident - least)), env={JITTER: trained_layers})
    assert all(3 < rank["offloaded_inputs"] <= trained_layers for rank in job.read("plan.json")["ranks"])
    assert job.logged("loss") == pytest.approx(losses, rel=1e-5)
    jobs.assert_same_weights(job.weights(), weights)
