#include "config/key_hints.h"

#include <fmt/core.h>

#include "base/text.h"
#include "config/argparse.h"

namespace shardfit::config {
namespace {

// Names of one setting: the two dialects' own, and those of TRL, PEFT, Axolotl and torchtune.
constexpr std::string_view kSynonyms[] = {
    "model_name_or_path model base_model model_path model_id",
    "finetuning_type tuner_type train_type",
    "cutoff_len max_length max_seq_length max_seq_len sequence_len model_max_length block_size",
    "lora_rank lora_r",
    "lora_target target_modules lora_target_modules",
    "additional_target modules_to_save",
    "adapter_name_or_path adapters",
    "quantization_bit quant_bits load_in_4bit load_in_8bit",
    "dataset dataset_name train_file data_path train_dataset",
    "eval_dataset val_dataset validation_file",
    "val_size split_dataset_ratio val_set_size",
    "default_system system system_prompt",
    "learning_rate lr",
    "num_train_epochs epochs num_epochs",
    "per_device_train_batch_size batch_size micro_batch_size train_batch_size",
    "lr_scheduler_type lr_scheduler",
    "freeze_vision_tower freeze_vit",
    "packing sample_packing",
};

// Empty if nothing is near.
std::string nearest_key(const std::string& name, const KeyTable& keys) {
  if (is_one_of(name, "wandb_project wandb_entity")) {
    return fmt::format(" Set the environment variable WANDB_{}.", name == "wandb_project" ? "PROJECT" : "ENTITY");
  }
  for (const std::string_view synonyms : kSynonyms) {
    if (!is_one_of(name, synonyms)) continue;
    for (const std::string& other : split_list(synonyms, ' ')) {
      if (keys.honours(other)) return fmt::format(" Did you mean {}?", in_quotes(keys.find(other)->name));
    }
  }
  std::string hint = did_you_mean(name, keys.names());
  if (const auto whole = keys_starting_with(name, keys); hint.empty() && whole.size() > 1) {
    constexpr std::size_t kNamed = 4;
    hint = fmt::format(" It is the start of {}.", first_few(whole, kNamed));
  }
  return hint;
}

}  // namespace

std::string hint_for_unknown(const std::string& name, const KeyTable& keys) {
  std::string hint = nearest_key(name, keys);
  if (keys_of(keys.is_swift ? Dialect::kLlamaFactory : Dialect::kSwift).honours(name)) {
    hint += keys.is_swift ? " It is a key of LLaMA-Factory, whose jobs `shardfit train` runs."
                          : " It is a key of ms-swift, whose jobs `shardfit sft` runs.";
  }
  if (keys.is_swift && keys_of(Dialect::kSwiftRlhf).honours(name)) hint += " It is a key of `shardfit rlhf`.";
  return hint.empty() ? " Remove it; --help lists the keys." : hint;
}

}  // namespace shardfit::config
