#include "report/model_card.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "report/job_summary.h"
#include "report/run_summary.h"

namespace shardfit {
namespace {

// The card's last line, by which it is known for ours as long as the text above it is unchanged.
constexpr std::string_view kSealStart = "<!-- Written by shardfit.";

std::string seal_of(std::string_view text) {
  std::uint32_t hash = 2166136261U;  // FNV-1a.
  for (const unsigned char byte : text) hash = (hash ^ byte) * 16777619U;
  return fmt::format("{} A later run replaces this file only if it is unedited. {:08x} -->\n", kSealStart, hash);
}

std::string one_line(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

// A user's text as Markdown that shows just that text.
std::string escaped(const std::string& text) {
  std::string result;
  for (const char letter : Json::parse(one_line(text)).get<std::string>()) {  // Valid UTF-8.
    if (std::string_view("<>&|~$:@").find(letter) != std::string_view::npos) {
      result += fmt::format("&#{};", static_cast<int>(letter));  // Not every renderer lets a backslash escape these.
      continue;
    }
    if (std::string_view("\\`*_[]#").find(letter) != std::string_view::npos) result += '\\';
    result += static_cast<unsigned char>(letter) < ' ' ? ' ' : letter;
  }
  return result;
}

std::string front_matter(const Job& job) {
  const bool adapter = job.tuning.method == Method::kLora;
  const bool embedding = job.data.task == Task::kEmbedding;
  std::string text = fmt::format("---\nlibrary_name: {}\npipeline_tag: {}\n",
                                 adapter     ? "peft"
                                 : embedding ? "sentence-transformers"
                                             : "transformers",
                                 embedding ? "sentence-similarity" : "text-generation");
  if (const auto id = hub_id(job.model)) {  // The Hub refuses a card whose base is a path.
    text += fmt::format("base_model: {}\nbase_model_relation: {}\n", one_line(*id), adapter ? "adapter" : "finetune");
  }
  return text + fmt::format("tags:\n- shardfit\n- generated_from_trainer\n{}---\n\n", adapter ? "- lora\n" : "");
}

std::string introduction(const Job& job) {
  const auto id = hub_id(job.model);
  const std::string base =
      id ? fmt::format("[{}](https://huggingface.co/{})", escaped(*id), *id) : escaped(base_name(job.model));
  const char* kind = job.data.task == Task::kEmbedding  ? "to embed texts"
                     : job.data.task == Task::kPretrain ? "on plain text"
                                                        : "on conversations";
  return fmt::format("# {}\n\n{} {}, trained {} with shardfit. The base model's licence applies.\n\n",
                     escaped(run_name(job.output)),
                     job.tuning.method == Method::kLora ? "A LoRA adapter for" : "A fine-tuned version of", base, kind);
}

std::string use_section(const Job& job) {
  return fmt::format("## Use\n\nIn this folder:\n\n```sh\nshardfit {}\n```\n\n",
                     job.data.task == Task::kEmbedding ? "embed . --input texts.txt --output vectors.npy" : "chat .");
}

std::string data_section(const DataSettings& data) {
  std::string text = "## Data\n\n- Training: " + escaped(join(public_names(data.datasets))) + "\n";
  if (!data.evaluation_datasets.empty()) {
    text += "- Evaluation: " + escaped(join(public_names(data.evaluation_datasets))) + "\n";
  } else if (data.val_size > 0) {
    text +=
        fmt::format("- Evaluation: {} of those rows, held out\n",
                    data.val_size < 1 ? fmt::format("{:g}%", 100 * data.val_size) : fmt::format("{}", data.val_size));
  }
  return text + "\n";
}

std::string results_section(const Plan& plan, const RunOutcome& outcome) {
  std::string text = "## Results\n\n| Measure | Value |\n|---|---|\n";
  const auto row = [&text](std::string_view name, std::string_view value) {
    text += fmt::format("| {} | {} |\n", name, value);
  };
  row("Steps", fmt::format("{} ({:.4g} epochs)", with_commas(outcome.steps), outcome.epochs));
  if (!outcome.stopped_early.empty()) row("Stopped early", escaped(outcome.stopped_early));
  if (outcome.skipped_steps > 0) row("Steps skipped as not finite", with_commas(outcome.skipped_steps));
  row("Tokens", with_commas(outcome.tokens));
  row("Trained parameters", with_commas(plan.trainable_parameters) + " of " + with_commas(plan.parameters));
  row(outcome.skipped_steps > 0 ? "Mean training loss, without the skipped steps" : "Mean training loss",
      loss_text(outcome.train_loss.value_or(NAN)));
  if (const auto& evaluation = outcome.evaluation) {
    row("Evaluation loss", loss_text(evaluation->loss));
    for (const auto& [name, value] : evaluation->metrics) row("Evaluation " + escaped(name), loss_text(value));
  }
  if (outcome.best) {
    row("Best checkpoint", fmt::format("step {} ({})", outcome.best->step, loss_text(outcome.best->metric)));
  }
  if (!plan.hardware.ranks.empty()) {
    row("Hardware", counted(std::ssize(plan.hardware.ranks), "rank") + " on " + escaped(plan.hardware.ranks[0].name));
  }
  return text + "\n";
}

// Each line starts with our key and has no line break, so no value can end the block.
std::string settings_section(const Job& job, const Plan& plan) {
  std::string text = "## Settings\n\n```yaml\n";
  const Json settings = resolved_settings(job, plan);
  for (const auto& [key, value] : settings.items()) {
    std::string written = one_line(value);
    if (value.is_number_float() && written.find('.') == std::string::npos && written.find('e') != std::string::npos) {
      written.insert(written.find('e'), ".0");  // YAML 1.1 takes 1e-05 for text.
    }
    text += fmt::format("{}: {}\n", key, written);
  }
  return text + "```\n\n";
}

}  // namespace

std::string model_card(const Job& job, const Plan& plan, const RunOutcome& outcome) {
  const std::string text = front_matter(job) + introduction(job) + use_section(job) + data_section(job.data) +
                           results_section(plan, outcome) + settings_section(job, plan);
  return text + seal_of(text);
}

bool is_untouched_model_card(const Path& file) {
  try {
    const std::string text = read_file(file, mib(1));
    const std::size_t seal = text.rfind(kSealStart);
    return seal != std::string::npos && text.substr(seal) == seal_of(text.substr(0, seal));
  } catch (const UserError&) {
    return false;
  }
}

void write_model_card(const Path& folder, const std::string& card) {
  const auto is_free = [&folder](const char* name) {
    std::error_code ignored;
    return !exists(symlink_status(folder / name, ignored)) || is_untouched_model_card(folder / name);
  };
  if (is_free("README.md")) {
    write_file(folder / "README.md", card);
  } else if (is_free("MODEL_CARD.md")) {
    write_file(folder / "MODEL_CARD.md", card);
    log_note(fmt::format("{} is yours, so it stays. This run's model card is MODEL_CARD.md beside it.",
                         (folder / "README.md").string()));
  } else {
    log_note(fmt::format("README.md and MODEL_CARD.md in {} are yours, so they stay, and this run has no model card.",
                         folder.string()));
  }
}

}  // namespace shardfit
