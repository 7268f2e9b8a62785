// The keys that shardfit acts on, with LLaMA-Factory's defaults.
#include "config/keys.h"

namespace shardfit::config {
namespace {

using Text = std::string_view;

Key flag(Text name, Text meaning) { return {name, Type::kFlag, "false", meaning}; }
Key text(Text name, Text fallback, Text meaning) { return {name, Type::kText, fallback, meaning}; }
Key number(Text name, Text fallback, Range range, Text meaning) {
  return {name, Type::kNumber, fallback, meaning, range};
}
Key choice(Text name, Text fallback, Text meaning, Text choices, Text unsupported = "") {
  return {name, Type::kChoice, fallback, meaning, {}, choices, unsupported};
}

// The limits keep products such as rows x accumulation x ranks within 64 bits.
constexpr Range kBatchFactor = whole_numbers(1, 1e6);
constexpr Range kSeed = whole_numbers(0, 4294967295);
constexpr Range kStepsOrShare{.high = 1e12};

}  // namespace

const std::vector<Section>& honoured_keys() {
  static const std::vector<Section> sections = {
      {"Model and method",
       {
           text("model_name_or_path", "", "A model folder, or a Hugging Face id. Required."),
           text("model_revision", "main", "The branch, tag or commit of a Hugging Face id."),
           text("cache_dir", "", "Where downloads go, in place of the standard Hugging Face cache."),
           choice("stage", "sft", "The task", "sft", "pt rm ppo dpo kto"),
           flag("do_train", "Must be true to train."),
           text("finetuning_type", "lora", "What is trained. Must be set to full."),
           flag("bf16", "Compute in bfloat16, with fp32 master weights. Otherwise all is fp32."),
           flag("fp16", "Compute in float16. For plan and preview only."),
           {"deepspeed", Type::kAnything, "",
            "A DeepSpeed JSON file, or the JSON itself. Without it the planner picks the stage."},
       }},
      {"Data",
       {
           {"dataset", Type::kList, "", "Names from dataset_info.json, with commas between them."},
           text("dataset_dir", "data", "The folder that holds dataset_info.json."),
           text("template", "", "The chat template."),
           {"default_system", Type::kProse, "", "The system text of rows that have none, in place of the template's."},
           number("cutoff_len", "2048", whole_numbers(1, 1e7), "Longer rows are cut to this many tokens."),
           number("max_samples", "", whole_numbers(1), "Use only this many rows, the first, of each data set."),
           number("val_size", "0", kStepsOrShare, "Rows held out for evaluation: below 1 a share, otherwise a count."),
           number("seed", "42", kSeed, "Seeds the held-out split, the order of rows and all other randomness."),
           number("data_seed", "", kSeed, "Seeds the order of rows, in place of seed."),
       }},
      {"Steps",
       {
           number("per_device_train_batch_size", "8", kBatchFactor,
                  "A step has this x gradient_accumulation_steps x ranks rows. It sets the maths, not the memory."),
           number("gradient_accumulation_steps", "1", kBatchFactor, "See per_device_train_batch_size."),
           number("num_train_epochs", "3", {.high = 1e6}, "Passes over the data; may be fractional."),
           number("max_steps", "-1", whole_numbers(-1), "If positive, the number of steps, in place of epochs."),
           flag("dataloader_drop_last", "Leave out the rows that do not fill an epoch's last batch."),
       }},
      {"Optimizer",
       {
           choice("optim", "adamw_torch", "AdamW, under any of its names",
                  "adamw_torch adamw_torch_fused adamw_apex_fused", "*"),
           number("learning_rate", "5e-5", kNotNegative, "The peak rate."),
           number("adam_beta1", "0.9", kBelowOne, "The decay of the first moment."),
           number("adam_beta2", "0.999", kBelowOne, "The decay of the second moment."),
           number("adam_epsilon", "1e-8", kPositive, "Added to the root of the second moment."),
           number("weight_decay", "0", kNotNegative, "Decoupled decay of all weights but norms and biases."),
           number("max_grad_norm", "1", kNotNegative, "The limit on the global gradient norm; 0 for none."),
           choice("lr_scheduler_type", "linear", "The schedule",
                  "constant constant_with_warmup linear cosine cosine_with_restarts cosine_with_min_lr "
                  "cosine_warmup_with_min_lr polynomial inverse_sqrt warmup_stable_decay reduce_lr_on_plateau"),
           {"lr_scheduler_kwargs", Type::kAnything, "", "The schedule's parameters, as a map or as JSON."},
           number("warmup_ratio", "0", kShare, "The share of all steps that warm up, rounded up."),
           number("warmup_steps", "0", kStepsOrShare, "If positive, wins over warmup_ratio. Below 1, a share."),
       }},
      {"Output and evaluation",
       {
           text("output_dir", "", "Where the model and the logs go. Required to train."),
           flag("overwrite_output_dir", "Train even if output_dir holds an earlier run."),
           choice("logging_strategy", "steps", "When to log", "no steps epoch"),
           number("logging_steps", "500", kStepsOrShare, "Steps between log lines. Below 1, a share of all steps."),
           flag("logging_first_step", "Also log the first step."),
           choice("eval_strategy", "no", "When to evaluate (formerly evaluation_strategy)", "no steps epoch"),
           number("eval_steps", "", kStepsOrShare,
                  "Steps between evaluations, if not logging_steps. Below 1, a share."),
           flag("do_eval", "Evaluate after the last step. Any eval_strategy but no implies it."),
           choice("save_strategy", "steps", "When to save a checkpoint", "no steps epoch", "best"),
           number("save_steps", "500", kStepsOrShare, "Steps between checkpoints; 0 for none. Below 1, a share."),
           number("save_total_limit", "0", whole_numbers(-1), "If positive, keep only this many checkpoints."),
           flag("save_only_model", "Leave the optimizer's state out of checkpoints."),
           flag("plot_loss", "Gives a warning: no plot is drawn yet."),
           {"report_to", Type::kList, "none", "Any other value gives a warning: only log files are written."},
       }},
      {"Hardware and memory",
       {
           number("nproc", "", whole_numbers(1, 1024),
                  "Ranks on this machine. Without it: NPROC_PER_NODE, else one for each GPU, or one on a CPU."),
           choice("device", "", "Where to compute, if not on the GPUs that are found", "cpu cuda"),
           flag("use_cpu", "The same as device: cpu."),
           flag("no_cuda", "The same as device: cpu."),
           {"device_memory", Type::kSizes, "", "Each rank's limit: one size such as 24GiB, or one for each rank."},
           {"host_memory", Type::kSize, "", "The limit on one machine's host memory."},
           text("offload_dir", "", "A folder for state that fits nowhere else. Wins over DeepSpeed's nvme_path."),
           choice("placement", "auto", "Whether the planner places the state, or the DeepSpeed file does",
                  "auto exact"),
           flag("disable_gradient_checkpointing",
                "With placement: exact, keep all activations. Otherwise the planner keeps as many as fit."),
           flag("gradient_checkpointing", "If true, wins over disable_gradient_checkpointing."),
           number("ddp_timeout", "1800", whole_numbers(1), "Seconds that a rank waits for the others."),
           text("gpus", "", "For plan only: one machine's cards, such as 8xH200, 4x24GiB or 15GiB,12GiB."),
           number("nodes", "1", whole_numbers(1, 65536), "For plan only: how many such machines there are."),
       }},
  };
  return sections;
}

}  // namespace shardfit::config
