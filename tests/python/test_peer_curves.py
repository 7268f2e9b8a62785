"""From the data files to the last update, a job follows the curve that LLaMA-Factory logged for it."""

import json

import pytest

import jobs
import peer_curves

LOGGED_TO = 5e-5  # The Trainer rounds a training loss to four decimals.


@pytest.mark.parametrize(("name", "ranks"), [("full", 1), ("full", 2), ("freeze", 1)])
def test_a_job_follows_the_peers_curve(make_job, name, ranks):
    keys = dict(peer_curves.JOBS[name])
    if ranks > 1:
        keys |= {"stage": 3, "gradient_accumulation_steps": keys["gradient_accumulation_steps"] // ranks}
    job = make_job(ranks=ranks, **keys)
    job.train()
    ours, theirs = peer_curves.curves_of(job), json.loads(peer_curves.RECORD.read_text())["curves"][name]
    assert ours["loss"] == pytest.approx(theirs["loss"], abs=LOGGED_TO + jobs.LOSS_TOLERANCE * max(theirs["loss"]))
    assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=jobs.NORM_TOLERANCE)
    assert ours["learning_rate"] == pytest.approx(theirs["learning_rate"], rel=1e-9)
    assert ours["eval_loss"] == pytest.approx(theirs["eval_loss"], rel=jobs.LOSS_TOLERANCE)
