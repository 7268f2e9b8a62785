"""Makes a small mixture of experts to try things on: SmolLM2-135M-Instruct as a Mixtral, each MLP four times."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, MixtralConfig

SOURCE, FOLDER, EXPERTS = "HuggingFaceTB/SmolLM2-135M-Instruct", "saves/upcycled", 4

torch.manual_seed(0)
dense = AutoModelForCausalLM.from_pretrained(SOURCE)
keys = {key: value for key, value in dense.config.to_dict().items() if key not in ("model_type", "architectures")}
sparse = AutoModelForCausalLM.from_config(MixtralConfig(**keys, num_local_experts=EXPERTS, num_experts_per_tok=2))
weights = {name: weight for name, weight in dense.state_dict().items() if ".mlp." not in name}
for index, layer in enumerate(dense.model.layers):
    mlp, prefix = layer.mlp, f"model.layers.{index}.mlp"
    weights[f"{prefix}.experts.gate_up_proj"] = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]).expand(
        EXPERTS, -1, -1
    )
    weights[f"{prefix}.experts.down_proj"] = mlp.down_proj.weight.expand(EXPERTS, -1, -1)
    weights[f"{prefix}.gate.weight"] = 0.02 * torch.randn(EXPERTS, dense.config.hidden_size)
sparse.load_state_dict(weights)
sparse.save_pretrained(FOLDER)
AutoTokenizer.from_pretrained(SOURCE).save_pretrained(FOLDER)
