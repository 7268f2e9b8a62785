"""Trains a tiny Llama through real callers at stage 3, and writes their curves. It runs under DeepSpeed too:

    deepspeed --num_gpus 2 callers.py FOLDER [CALLER...]

callers.json has what DeepSpeed 0.20.3 gave on two CPU ranks, with the packages of requirements-dev.txt.
"""

import json
import os
import sys
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast, Trainer, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

WORDS = 32
ZERO3 = {
    **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto"),
    "gradient_clipping": "auto",
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 10000, "stage3_gather_16bit_weights_on_model_save": True},
}


def settings(**others):
    return {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 4 // dist.get_world_size(),
        "max_steps": 4,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-5,
        "weight_decay": 0.1,
        "logging_steps": 1,
        "save_steps": 2,
        "report_to": [],
        "disable_tqdm": True,
        "bf16": False,
        "use_cpu": True,
        "ddp_backend": "gloo",
        "deepspeed": json.loads(json.dumps(ZERO3)),
        **others,
    }


def write_model(folder):
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=WORDS, tie_word_embeddings=True, **shape))
    generator = torch.Generator().manual_seed(0)
    for name, weight in sorted(model.named_parameters()):
        weight.data.normal_(1 if "norm" in name else 0, 0.2, generator=generator)
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(WORDS)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if dist.get_rank() == 0:
        PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2").save_pretrained(folder)
    dist.barrier()


def rows(count=32):
    tokens = torch.randint(3, WORDS, (count, 1), generator=torch.Generator().manual_seed(1))
    return [{"input_ids": row, "labels": row} for row in 3 + (tokens + torch.arange(8)) % (WORDS - 3)]


def text(tokens):
    return "".join(f" w{token}" for token in tokens)


def curve(trainer):
    assert isinstance(trainer.model_wrapped, deepspeed.DeepSpeedEngine)
    return [
        float(entry[key]) for entry in trainer.state.log_history if "loss" in entry for key in ("loss", "grad_norm")
    ]


def trainer(base, output):
    arguments = TrainingArguments(output, **settings(gradient_checkpointing=True))
    model = AutoModelForCausalLM.from_pretrained(base)
    trainer = Trainer(model, arguments, train_dataset=rows())
    trainer.train()
    trainer.save_model()
    dist.barrier()
    prompt = rows()[dist.get_rank()]["input_ids"][None]
    answer = model.eval().generate(prompt, max_new_tokens=2 + 3 * dist.get_rank(), do_sample=False, synced_gpus=True)
    saved = load_file(output / "model.safetensors")["model.embed_tokens.weight"]
    return [*curve(trainer), trainer.evaluate(rows(8))["eval_loss"], saved.norm().item(), *answer[0].tolist()]


def peft(base, output):
    """Stops half-way, and resumes."""
    from peft import LoraConfig, get_peft_model

    for checkpoint in (None, output / "checkpoint-2"):
        arguments = TrainingArguments(output, **settings())
        model = AutoModelForCausalLM.from_pretrained(base)
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"))
        trainer = Trainer(model, arguments, train_dataset=rows())
        trainer.train(checkpoint and str(checkpoint))
    dist.barrier()
    saved = load_file(output / "checkpoint-4/adapter_model.safetensors")
    return [*curve(trainer), sum(weight.square().sum() for weight in saved.values()).item()]


def accelerate(base, output):
    plugin = DeepSpeedPlugin(
        hf_ds_config=json.loads(json.dumps(ZERO3)), gradient_clipping=0.5, gradient_accumulation_steps=2
    )
    PartialState(cpu=True, backend="gloo").distributed_type = DistributedType.DEEPSPEED  # As the Trainer does on a CPU.
    accelerator = Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=2)
    model = AutoModelForCausalLM.from_pretrained(base)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-5)
    model, optimizer, loader = accelerator.prepare(model, optimizer, torch.utils.data.DataLoader(rows(), batch_size=2))
    assert isinstance(model, deepspeed.DeepSpeedEngine)
    losses = []
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(accelerator.gather(loss.detach()).mean().item())
        if len(losses) == 4:
            accelerator.save_state(output)
    accelerator.load_state(output)
    return [*losses, model(**batch).loss.item()]


def sft(base, output):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    data = Dataset.from_list([{"text": text(row["input_ids"][: 4 + i % 5])} for i, row in enumerate(rows())])
    trainer = SFTTrainer(str(base), SFTConfig(output, **settings()), train_dataset=data)
    trainer.train()
    return curve(trainer)


def dpo(base, output):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    pairs = [row["input_ids"] for row in rows()]
    data = [{"prompt": text(ids[:3]), "chosen": text(ids[3:]), "rejected": text(ids[:4].flip(0))} for ids in pairs]
    trainer = DPOTrainer(str(base), args=DPOConfig(output, **settings()), train_dataset=Dataset.from_list(data))
    trainer.train()
    return curve(trainer)


def main():
    folder, *names = (word for word in sys.argv[1:] if not word.startswith("--local_rank"))
    folder = Path(folder)
    deepspeed.init_distributed("gloo")
    write_model(folder / "base")
    curves = {}
    for name in names or ("trainer", "peft", "accelerate", "sft", "dpo"):
        curves[name] = globals()[name](folder / "base", folder / name)
        AcceleratorState._reset_state(reset_partial_state=True)
        unset_hf_deepspeed_config()
        os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
        if dist.get_rank() == 0:
            (folder / "curves.json").write_text(json.dumps(curves))
    dist.barrier()


if __name__ == "__main__":
    main()
