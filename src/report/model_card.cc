#include "report/model_card.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "checkpoint/fingerprint.h"
#include "checkpoint/own_files.h"
#include "config/job_fields.h"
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
  const TaskTraits& task = job.data.traits();
  std::string text =
      fmt::format("---\nlibrary_name: {}\npipeline_tag: {}\n", adapter ? "peft" : task.library, task.pipeline);
  if (const auto id = hub_id(job.model)) {  // The Hub refuses a card whose base is a path.
    text += fmt::format("base_model: {}\nbase_model_relation: {}\n", one_line(*id), adapter ? "adapter" : "finetune");
  }
  return text + fmt::format("tags:\n- shardfit\n- generated_from_trainer\n{}---\n\n", adapter ? "- lora\n" : "");
}

std::string introduction(const Job& job) {
  const auto id = hub_id(job.model);
  const std::string base =
      id ? fmt::format("[{}](https://huggingface.co/{})", escaped(*id), *id) : escaped(base_name(job.model));
  return fmt::format("# {}\n\n{} {}, trained {} with shardfit. The base model's licence applies.\n\n",
                     escaped(run_name(job.output)),
                     job.tuning.method == Method::kLora ? "A LoRA adapter for" : "A fine-tuned version of", base,
                     job.data.traits().purpose);
}

std::string use_section(const Job& job) {
  if (*job.data.traits().usage == '\0') return "";
  return fmt::format("## Use\n\nIn this folder:\n\n```sh\nshardfit {}\n```\n\n", job.data.traits().usage);
}

// The job's, with the values that the last steps were trained with.
Json trained_settings(const Job& job, const Plan& plan, const Facts& trained) {
  Json settings = resolved_settings(job, plan);
  for (const auto& [key, text] : trained) {
    const Json value = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    if (value.is_null() || value.is_discarded()) {
      settings.erase(key);
    } else {
      settings[key] = value;
    }
  }
  return settings;
}

std::string row_counts(const RowTally& tally) {
  std::vector<std::string> parts{with_commas(tally.read) + " read"};
  for (const auto& [count, fate] :
       {std::pair{tally.unreadable, "dropped as unreadable"},
        {tally.unusable, "dropped as too long, with nothing to learn, or beyond the template"},
        {tally.copies_of_held_out, "dropped from training as copies of held-out rows"},
        {tally.cut, "cut short"}}) {
    if (count > 0) parts.push_back(fmt::format("{} {}", with_commas(count), fate));
  }
  return parts.size() > 1 ? join(parts, "; ") : parts.front() + ", none dropped or cut";
}

std::string data_section(const DataSettings& data, const RowTally& tally, const Json& settings) {
  std::vector<std::string> names;
  for (const Json& name : settings.value("dataset", Json()))
    names.push_back(name.is_string() ? name.get<std::string>() : "");
  std::string text = "## Data\n\n- Training: " + escaped(join(names)) + "\n";
  if (!data.evaluation_datasets.empty()) {
    text += "- Evaluation: " + escaped(join(public_names(data.evaluation_datasets))) + "\n";
  } else if (data.val_size > 0) {
    text +=
        fmt::format("- Evaluation: {} of those rows{}\n",
                    data.val_size < 1 ? fmt::format("{:g}%", 100 * data.val_size) : fmt::format("{}", data.val_size),
                    tally.not_held_out > 0 ? "" : ", held out");
  }
  if (tally.not_held_out > 0) text += "- No row is held out: the evaluation rows were trained on\n";
  return text + "- Rows: " + row_counts(tally) + "\n\n";
}

std::string results_section(const Plan& plan, const RunOutcome& outcome) {
  std::string text = "## Results\n\n| Measure | Value |\n|---|---|\n";
  const auto row = [&text](std::string_view name, std::string_view value) {
    text += fmt::format("| {} | {} |\n", name, value);
  };
  row("Steps", fmt::format("{} ({:.4g} epochs)", with_commas(outcome.steps), outcome.epochs));
  if (!outcome.stopped_early.empty()) row("Stopped early", escaped(outcome.stopped_early));
  if (outcome.skipped_steps > 0) row("Steps skipped as not finite", with_commas(outcome.skipped_steps));
  if (outcome.result_step != outcome.steps) row("Weights", "those of step " + with_commas(outcome.result_step));
  if (!outcome.diverged.empty()) row("Diverged", escaped(outcome.diverged));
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
std::string settings_block(const Json& settings) {
  std::string text = "```yaml\n";
  for (const auto& [key, value] : settings.items()) {
    std::string written = one_line(value);
    if (value.is_number_float() && written.find('.') == std::string::npos && written.find('e') != std::string::npos) {
      written.insert(written.find('e'), ".0");  // YAML 1.1 takes 1e-05 for text.
    }
    text += fmt::format("{}: {}\n", key, written);
  }
  return text + "```\n\n";
}

std::string settings_section(const Json& settings, const Provenance& provenance, int64_t steps) {
  const std::vector<Provenance::Stretch>& stretches = provenance.stretches;
  std::string text = "## Settings\n\n";
  if (!provenance.start.empty()) {
    text +=
        fmt::format("Step 1 began with the weights of an earlier run's {}, whose training is not described here.\n\n",
                    escaped(provenance.start));
  }
  const Facts& last = stretches.back().settings;
  for (std::size_t i = 0; i < stretches.size(); ++i) {
    const bool is_last = i + 1 == stretches.size();
    const std::string range = fmt::format("Steps {} to {}", with_commas(stretches[i].after_step + 1),
                                          with_commas(is_last ? steps : stretches[i + 1].after_step));
    if (stretches[i].settings.empty()) {
      text += range + " come from a checkpoint that does not record its settings.\n\n";
    } else if (is_last) {
      text += (i == 0 ? "" : range + " had these:\n\n") + settings_block(settings);
    } else {
      const std::string changes = join(changed_settings(stretches[i].settings, last));
      text += fmt::format("{} had {}.\n\n", range,
                          changes.empty() ? "the settings below" : "other settings: " + escaped(changes));
    }
  }
  return text;
}

}  // namespace

std::string model_card(const PreparedJob& prepared, const Plan& plan, const RunOutcome& outcome,
                       const Provenance& provenance) {
  const Job& job = prepared.job;
  const Json settings = trained_settings(job, plan, provenance.stretches.back().settings);
  const std::string text = front_matter(job) + introduction(job) + use_section(job) +
                           data_section(job.data, prepared.dataset.tally, settings) + results_section(plan, outcome) +
                           settings_section(settings, provenance, outcome.steps);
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
    return !is_taken(folder / name) || is_untouched_model_card(folder / name);
  };
  const bool as_readme = is_free("README.md");
  if (!as_readme && !is_free("MODEL_CARD.md")) {
    return log_note(fmt::format(
        "README.md and MODEL_CARD.md in {} are yours, so they stay, and this run has no model card.", folder.string()));
  }
  const std::string name = as_readme ? "README.md" : "MODEL_CARD.md";
  try {
    write_file(folder / name, card);
    OwnFiles(folder).record({name}, OwnFiles::Part::kCard);
  } catch (const RunError& error) {
    return log_warning(fmt::format("the model card could not be written: {}", error.what()));
  }
  if (as_readme) return;
  log_note(fmt::format("{} is yours, so it stays. This run's model card is MODEL_CARD.md beside it.",
                       (folder / "README.md").string()));
}

}  // namespace shardfit
