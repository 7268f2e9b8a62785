"""The comparison that the other tests rest on lets rounding through, and nothing else."""

import dataclasses

import pytest

import jobs
import oracle

train_afresh = oracle.train.__wrapped__


def assert_agree(found, expected):
    jobs.assert_same_outcome(found.losses, found.grad_norms, found.weights[-1], expected)


@pytest.mark.parametrize("model", ["llama", "biased", "qwen2"])
def test_the_tolerances_admit_fp64_arithmetic(make_job, monkeypatch, model):
    job = make_job(model)
    expected = job.expected()
    load = oracle.load
    monkeypatch.setattr(oracle, "load", lambda folder: load(folder).double())
    wide = train_afresh(job.recipe())
    wide.weights[-1] = {name: weight.float() for name, weight in wide.weights[-1].items()}
    assert_agree(wide, expected)


@pytest.mark.parametrize(
    "mistake",
    [{"weight_decay": 0}, {"decay_everything": True}, {"max_grad_norm": 0}, {"betas": (0.9, 0.96)}, {"epsilon": 1e-6}],
    ids=lambda mistake: next(iter(mistake)),
)
def test_the_weights_show_a_wrong_update_rule(make_job, mistake):
    job = make_job()
    wrong = train_afresh(dataclasses.replace(job.recipe(), **mistake))
    with pytest.raises(AssertionError):
        jobs.assert_same_weights(wrong.weights[-1], job.expected().weights[-1])


def test_the_weights_show_a_gradient_for_the_padding_row(make_job, monkeypatch):
    job = make_job()
    expected = job.expected()
    model = oracle.load(job.recipe().model)
    model.get_input_embeddings().padding_idx = None
    monkeypatch.setattr(oracle, "load", lambda folder: model)
    with pytest.raises(AssertionError):
        jobs.assert_same_weights(train_afresh(job.recipe()).weights[-1], expected.weights[-1])
