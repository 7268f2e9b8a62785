"""peer_rows.py CASES.json RESULTS.json: the rows that a peer makes for each case. Runs in the peer's environment."""

import copy
import json
import sys
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def llama_factory_rows(keys: dict[str, Any]) -> list[Row]:
    data, hparams = import_module("llamafactory.data"), import_module("llamafactory.hparams")
    keys = {"stage": "sft", "do_train": True, "use_cpu": True, "report_to": "none", "output_dir": "output", **keys}
    model_args, data_args, training_args, *_ = hparams.get_train_args({**keys, "overwrite_output_dir": True})
    loaded = import_module("llamafactory.model").load_tokenizer(model_args)
    registered = data.TEMPLATES[keys["template"]]
    data.TEMPLATES[keys["template"]] = copy.deepcopy(registered)  # A job changes the template that it is given.
    template = data.get_template_and_fix_tokenizer(loaded["tokenizer"], data_args)
    data.TEMPLATES[keys["template"]] = registered
    template.mm_plugin = import_module("llamafactory.data.mm_plugin").get_mm_plugin("base")  # The rows are text.
    rows = data.get_dataset(template, model_args, data_args, training_args, keys["stage"], **loaded)["train_dataset"]
    if keys["stage"] == "sft":
        return [{"input_ids": row["input_ids"], "labels": row["labels"]} for row in rows]
    collate = import_module("transformers").DataCollatorForLanguageModeling(loaded["tokenizer"], mlm=False)
    return [{"input_ids": row["input_ids"], "labels": collate([row])["labels"][0].tolist()} for row in rows]


def swift_rows(command: str, words: list[str]) -> list[Row]:
    module, name = ("pretrain", "SwiftPretrain") if command == "pt" else ("sft", "SwiftSft")
    base = getattr(import_module(f"swift.pipelines.train.{module}"), name)

    def load_tokenizer_only(self: Any) -> None:
        self.model, self.processor = self.args.get_model_processor(load_model=False)
        self.processor.patch_size = self.processor.spatial_merge_size = 1  # Mistral 3's templates ask, even for text.

    pipeline = type("Rows", (base,), {"_prepare_model_tokenizer": load_tokenizer_only})
    options = ["--use_cpu", "true", "--torch_dtype", "float32", "--report_to", "none", "--output_dir", "output"]
    dataset = pipeline([*words, *options, "--model_type", "llama", "--check_model", "false"])._prepare_dataset()[0]
    rows = [dataset[at] for at in range(len(dataset))]
    if "embedding" in words:
        return [
            {"input_ids": [row["anchor_input_ids"], row["positive_input_ids"], *row.get("negative_input_ids", [])]}
            for row in rows
        ]
    return [{"input_ids": row["input_ids"], "labels": row["labels"]} for row in rows]


def main() -> None:
    results: list[list[Row] | str] = []
    for case in json.loads(Path(sys.argv[1]).read_text()):
        try:
            swift = case["command"] != "train"
            results.append(swift_rows(case["command"], case["words"]) if swift else llama_factory_rows(case["keys"]))
        except Exception:
            results.append(traceback.format_exc(limit=-2))
    Path(sys.argv[2]).write_text(json.dumps(results))


if __name__ == "__main__":
    main()
