"""Tiny jobs, and LLaMA-Factory's curves for them. To record these anew, with a Python that has LLaMA-Factory:

python tests/python/peer_curves.py VENV/bin/python
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import jobs
import tiny
from program import ROOT

RECORD = ROOT / "tests/fixtures/peer-curves.json"
_SHARED_KEYS = {"dataset": "short,chats", "max_steps": 8, "warmup_steps": 2, "cutoff_len": 96}
JOBS = {
    # Both pass the end of an epoch. The last step of an epoch of "full" is short.
    "full": {**_SHARED_KEYS, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4},
    "freeze": {**_SHARED_KEYS, "finetuning_type": "freeze", "template": "qwen", "mask_history": True},
}
JOBS["full"] |= {"val_size": 4, "eval_strategy": "steps", "eval_steps": 4}


def curves_of(job):
    return {field: job.logged(field) for field in ("loss", "grad_norm", "learning_rate", "eval_loss")}


def record(python, assets, folder, keys):
    folder.mkdir()
    job = jobs.Job(assets, folder, **keys, use_cpu=True, report_to="none")
    settings = job.own_copy("model_name_or_path") / "tokenizer_config.json"
    # The peer runs on transformers 4, where the class has this name.
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "cache")}
    subprocess.run([python, ROOT / "bench/peer.py", job.file], env=os.environ | offline, check=True)
    return curves_of(job)


def main(python):
    ask = "from importlib.metadata import version as v; print(*(f'{p} {v(p)}' for p in %r), sep=', ')"
    packages = ("llamafactory", "transformers", "torch")
    versions = subprocess.run([python, "-c", ask % (packages,)], capture_output=True, text=True, check=True).stdout
    with tempfile.TemporaryDirectory() as scratch:
        assets = tiny.Assets(Path(scratch))
        curves = {name: record(python, assets, Path(scratch) / name, keys) for name, keys in JOBS.items()}
    RECORD.write_text(json.dumps({"recorded_with": versions.strip(), "curves": curves}, indent=1) + "\n")


if __name__ == "__main__":
    main(sys.argv[1])
