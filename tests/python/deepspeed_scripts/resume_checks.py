"""Goes on from the checkpoints of engine_checks.py, on another number of ranks and at another stage."""

import harness
import models
import torch
from harness import check, folder, variables


@check(stage=(0, 1, 2, 3))
def resumes(stage):
    with variables(offload="disk" if stage % 2 else "", offload_dir=folder() / "offload"):
        _, twin = models.start(models.TiedAcrossBlocks(), 0)
        torch.manual_seed(5)
        engine, _ = models.start(models.TiedAcrossBlocks(), 3 - stage)
        _, client_state = engine.load_checkpoint(folder().parent / f"engine_checks/stage{stage}")
        assert (client_state["arguments"].seed, engine.global_steps) == (3, 2)
        models.train(engine, [2, 3])
    twin.train(range(4))
    models.assert_alike(engine, twin)


if __name__ == "__main__":
    harness.main()
