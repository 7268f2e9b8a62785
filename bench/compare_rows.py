"""Compares `shardfit preview --json` with the ids and labels that LLaMA-Factory and ms-swift make of the same job."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from measuring import PROGRAM, ROOT
from row_samples import Row, write_data, write_model

# Left out: names that these releases lack, such as chatglm2, and those that need a processor for images.
LLAMA_FACTORY = """alpaca breeze chatglm3 chatml chatml_de cpm4 deepseek deepseek3 deepseekcoder deepseekr1 default
empty ernie ernie_nothink fewshot gemma gemma2 gemma3 glm4 glm4_7 glm4_moe glmz1 gpt_oss granite3 granite4 llama2
llama2_zh llama3 ministral ministral3 mistral mistral_small olmo openchat openchat-3.6 opencoder phi phi4
phi4_mini qwen qwen3 qwen3_5 qwen3_5_nothink qwen3_6 qwen3_nothink sailor seed_coder smollm smollm2 solar vicuna
xuanyuan yi zephyr"""
SWIFT = """chatglm2 chatglm4 chatml deepseek deepseek_coder deepseek_r1 deepseek_v2_5 default dummy ernie gemma
gemma3_text gemma3_vision glm4 glm4_5 glm4_7 gpt_oss llama llama3 llama3_2 minicpm mistral_2501 mistral_2503
mistral_2506 mistral_2512 mistral_2512_thinking mistral_nemo phi3 phi4 qwen qwen2_5 qwen2_5_math qwen3 qwen3_5 qwen3_8
qwen3_coder qwen3_emb qwen3_nothinking qwen3_thinking qwq qwq_preview yi_coder zephyr"""
SWIFT_WITH_TOOLS = ("chatglm4", "glm4", "llama3", "mistral_2512", "qwen")  # The starts of their names.
SWIFT_WITHOUT_TOOLS = ("qwen3_coder", "qwen3_emb")
OTHER_TOOLS = ("glm4_7", "glm4_moe", "granite4")  # src/templates/README.md says how they differ.


@dataclass
class Case:
    command: str
    keys: dict[str, Any]

    def words(self) -> list[str]:
        words = []
        for key, value in self.keys.items():
            values = value if isinstance(value, list) else [value]
            words += [f"--{key}", *(each if isinstance(each, str) else json.dumps(each) for each in values)]
        return words


def llama_factory_cases(model: str) -> Iterator[Case]:
    def case(template: str, dataset: str = "alpaca,sharegpt,tools", **keys: Any) -> Case:
        return Case("train", {"model_name_or_path": model, "dataset": dataset, "template": template, **keys})

    for template in LLAMA_FACTORY.split():
        parallel_calls = "" if "glm" in template else ",openai"
        yield case(
            template, "alpaca,sharegpt,messages" + ("" if template in OTHER_TOOLS else ",tools" + parallel_calls)
        )
    for template in ("gpt_oss", "glm4_7"):
        yield case(template, "alpaca,sharegpt", enable_thinking=False, mask_history=True)
    for template in ("qwen3", "gemma2", "llama2"):
        yield case(template, cutoff_len=96)
        yield case(template, cutoff_len=96, mask_history=True)
    yield case("qwen3", enable_thinking=False)
    yield case("qwen3_6", mask_history=True, preserve_thinking=True)
    yield case("deepseekr1", enable_thinking=False, mask_history=True)
    yield case("mistral", train_on_prompt=True, default_system="Answer in French.")
    for template in ("llama3", "qwen", "default"):
        yield case(template, "text", stage="pt", packing=False, cutoff_len=64)


def swift_cases(model: str) -> Iterator[Case]:
    def case(template: str, dataset: str = "messages irregular", command: str = "sft", **keys: Any) -> Case:
        files = [f"data/{name}.jsonl" for name in dataset.split()]
        return Case(command, {"model": model, "template": template, "dataset": files, "dataset_shuffle": False, **keys})

    for template in SWIFT.split():
        tools = " tools agent" if template.startswith(SWIFT_WITH_TOOLS) and template not in SWIFT_WITHOUT_TOOLS else ""
        # Without a system text ms-swift leaves the placeholder {{SYSTEM}} in mistral_nemo's rows.
        yield case(
            template,
            "messages" if template in ("mistral_nemo", "gpt_oss") else "messages irregular" + tools,
            **({"system": "Be kind."} if template == "mistral_nemo" else {}),
        )
    yield case("qwen2_5", "alpaca sharegpt query openai")
    for scale in ("last_round", "all"):
        yield case("qwen3", "messages irregular tools", loss_scale=scale)
    for template in ("deepseek_r1", "glm4_5", "glm4_7", "qwen3_5"):
        yield case(template, loss_scale="last_round")
    yield case("qwen3_8", loss_scale="last_round")
    yield case("qwen3_5", loss_scale="last_round", preserve_thinking=True)
    for template in ("qwen3_5", "qwen3_8", "qwq_preview"):
        yield case(template, preserve_thinking=False)
    yield case("qwen3_5", add_non_thinking_prefix=False)
    yield case("qwen3_5", disable_ignore_empty_think=True)
    yield case("qwen3_thinking", loss_scale="ignore_empty_think")
    for strategy in ("delete", "left", "right"):
        yield case("llama", max_length=48, truncation_strategy=strategy, system="Be kind.")
    yield case("qwen", use_chat_template=False)
    yield case("qwen", "text", "pt")
    yield case("llama", "text", "pt", max_length=32, truncation_strategy="split")
    embedding = {"task_type": "embedding", "loss_type": "infonce"}
    for template in ("qwen2_5", "qwen3", "qwen3_emb"):
        yield case(template, "embedding", **embedding)
    yield case("qwen2_5", "embedding", use_chat_template=False, **embedding)


def start_peer(env: Path, cases: list[Case], folder: Path, name: str) -> subprocess.Popen[bytes]:
    described = [{"command": case.command, "keys": case.keys, "words": case.words()} for case in cases]
    (folder / f"{name}.cases").write_text(json.dumps(described))
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "OMP_NUM_THREADS": "1", "TQDM_DISABLE": "1"}
    caches = {"HF_HOME": str(folder / name), "MODELSCOPE_CACHE": str(folder / name)}
    with (folder / f"{name}.log").open("w") as log:
        command = [f"{env.absolute()}/bin/python", f"{ROOT}/bench/peer_rows.py", f"{name}.cases", f"{name}.rows"]
        return subprocess.Popen(command, cwd=folder, env=os.environ | offline | caches, stdout=log, stderr=log)


def has_target(row: Row) -> bool:
    """shardfit leaves out the rows that have none, which add nothing to the loss."""
    return "labels" not in row or any(label != -100 for label in row["labels"][1:])


def difference(case: Case, theirs: list[Row], folder: Path) -> str:
    """Empty if there is none."""
    dialect = [] if case.command == "train" else [case.command]
    command = [str(PROGRAM), "preview", *dialect, *case.words(), "--rows", "10000", "--json"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if result.returncode != 0:
        return result.stderr
    ours = [json.loads(line) for line in result.stdout.splitlines()]
    for number, (our, their) in enumerate(zip(ours, theirs, strict=False)):
        for key in their:
            if our[key] != their[key]:
                at = len(os.path.commonprefix([our[key], their[key]]))
                return f"row {number}, {key} from {at}: ours {our[key][at : at + 8]}, theirs {their[key][at : at + 8]}"
    return "" if len(ours) == len(theirs) > 0 else f"{len(ours)} rows here, {len(theirs)} there"


def report(name: str, cases: list[Case], folder: Path) -> bool:
    equal_cases = equal_rows = 0
    for case, theirs in zip(cases, json.loads((folder / f"{name}.rows").read_text()), strict=True):
        rows = [] if isinstance(theirs, str) else list(filter(has_target, theirs))
        problem = f"{name} failed: {theirs}" if isinstance(theirs, str) else difference(case, rows, folder)
        if problem:
            print(f"DIFFERENT: {case.command} {' '.join(case.words())}\n  {problem}")
        else:
            equal_cases, equal_rows = equal_cases + 1, equal_rows + len(rows)
    print(f"{name}: {equal_cases} of {len(cases)} jobs are equal, with {equal_rows:,} rows")
    return equal_cases == len(cases)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lf-env", type=Path, help="a virtual environment that has LLaMA-Factory")
    parser.add_argument("--swift-env", type=Path, help="a virtual environment that has ms-swift")
    parser.add_argument(
        "--tokenizer",
        type=Path,
        action="append",
        help="a folder with a tokenizer.json; may be repeated (default: SmolLM2's, and Phi-3's from ../shared)",
    )
    parser.add_argument("--templates", default="", help="only the jobs whose template matches this regular expression")
    arguments = parser.parse_args()
    if not arguments.lf_env and not arguments.swift_env:
        parser.error("name --lf-env, --swift-env or both")
    if not PROGRAM.exists():
        parser.error(f"{PROGRAM} is missing. Run `make build`.")
    sources = arguments.tokenizer
    if not sources:
        from huggingface_hub import snapshot_download

        smollm2 = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns="tokenizer*")
        sources = list(filter(Path.exists, [Path(smollm2), ROOT.parent / "shared/corpus/tokenizers/phi-3-mini"]))

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_data(folder / "data")
        models = [f"./model{number}" for number in range(len(sources))]
        for number, source in enumerate(sources):
            write_model(source, folder / models[number], add_bos=number % 2 == 1)
        peers = {
            name: (
                env,
                [
                    case
                    for model in models
                    for case in cases_of(model)
                    if re.match(arguments.templates, case.keys["template"])
                ],
            )
            for name, env, cases_of in (
                ("LLaMA-Factory", arguments.lf_env, llama_factory_cases),
                ("ms-swift", arguments.swift_env, swift_cases),
            )
            if env
        }
        running = {name: start_peer(env, cases, folder, name) for name, (env, cases) in peers.items()}
        failed = [name for name, process in running.items() if process.wait() != 0]
        for name in failed:
            print(f"{name} failed:\n{(folder / f'{name}.log').read_text()[-2000:]}", file=sys.stderr)
        verdicts = [name not in failed and report(name, cases, folder) for name, (_, cases) in peers.items()]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
