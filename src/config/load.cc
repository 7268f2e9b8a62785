// The order in which a job is read, and the size of its steps, which depends on the number of ranks.
#include "config/load.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "base/text.h"
#include "config/accelerate.h"
#include "config/course.h"
#include "config/deepspeed.h"
#include "config/dialects.h"
#include "config/hub_access.h"
#include "config/publishing.h"
#include "config/trainer.h"

namespace shardfit {
namespace config {
namespace {

// Without DeepSpeed the peers use torch's GradScaler, which halves at every overflow.
constexpr LossScaleSettings kTrainerLossScale{.window = 2000, .hysteresis = 1};

// With tensor or sequence parallelism, a peer gives the same rows to each rank of a group.
struct RankGroup {
  std::string_view key = "sequence_parallel_size";
  int64_t size = 1;
};

RankGroup read_rank_group(const Settings& settings) {
  RankGroup group;
  for (const std::string_view key : {"sequence_parallel_size", "deepspeed_autotp_size"}) {
    if (settings.integer(key) > 1) group = {key, group.size * settings.integer(key)};
  }
  return group;
}

// Here every rank has rows of its own, so each takes its share of the group's, and the step stays as it was.
void share_rows(const RankGroup& group, Purpose purpose, Job& job, Settings& settings, Problems& problems) {
  BatchSettings& batch = job.batch;
  const int64_t of_rows = std::gcd(batch.rows_per_rank, group.size);
  const int64_t of_accumulation = group.size / of_rows;
  const bool pools_negatives = job.data.task == Task::kEmbedding && !job.embedding.whole_step;
  if (batch.accumulation % of_accumulation == 0 && (of_accumulation == 1 || !pools_negatives)) {
    batch.rows_per_rank /= of_rows;
    batch.accumulation /= of_accumulation;
    problems.notes.push_back(fmt::format(
        "{}. No layer or sample is split: each rank takes 1/{} of the batch instead, so a step keeps its size.",
        stated(settings.cite(group.key)), group.size));
    return;
  }
  const std::string message = fmt::format(
      "{} ranks cannot divide a batch of {} x {} samples between them. Make {} a multiple of {}, or remove this key.",
      group.size, batch.rows_per_rank, batch.accumulation, kRowsKey, group.size);
  if (purpose == Purpose::kTrain) {
    settings.refuse(group.key, message);
  } else {
    problems.warn(settings.cite(group.key), message);
  }
}

// A fork's key, which its launcher turns into the accumulation for the ranks at hand.
void read_global_batch(Settings& settings, int64_t ranks, Purpose purpose, Problems& problems) {
  const int64_t wanted = settings.integer("global_batch_size");
  const int64_t micro_batch = settings.integer(kRowsKey) * ranks;
  settings.set_default(kAccumulationKey, std::to_string(std::max<int64_t>(1, wanted / micro_batch)));
  const int64_t rows = micro_batch * settings.integer(kAccumulationKey);
  if (rows == wanted) return;
  const std::string message =
      fmt::format("this is {}, but a step has {}: {} {} x {} {} x {}. Make them agree, or remove this key.", wanted,
                  counted(rows, "sample"), kRowsKey, settings.integer(kRowsKey), kAccumulationKey,
                  settings.integer(kAccumulationKey), counted(ranks, "rank"));
  // Beside both factors, the key only records the step that the file was written for.
  if (purpose == Purpose::kTrain && settings.given(kAccumulationKey) == nullptr) {
    settings.refuse("global_batch_size", message);
  } else {
    problems.warn(settings.cite("global_batch_size"), message);
  }
}

// `count_ranks` gives 0 where there is no answer. It is called only if something depends on it.
void read_steps(const std::optional<Value>& train_batch_size, const std::function<int()>& count_ranks, Purpose purpose,
                Job& job, Settings& settings, Problems& problems) {
  const bool is_swift = settings.keys().is_swift;
  const bool has_global_batch = !is_swift && settings.given("global_batch_size") != nullptr;
  const bool fills_step = is_swift && settings.given(kAccumulationKey) == nullptr && !train_batch_size;
  const bool mismatches = job.data.traits().rows == RowForm::kRated && job.data.rules.mismatches_within_steps;
  RankGroup group = read_rank_group(settings);
  const bool splits = settings.flag("split_batches");
  if (settings.integer("max_steps") <= 0 && purpose != Purpose::kPreview) settings.set_aside("streaming");
  const bool streams = settings.flag("streaming");
  const bool needs_ranks =
      train_batch_size || has_global_batch || fills_step || group.size > 1 || mismatches || splits || streams;
  const int ranks = needs_ranks ? count_ranks() : 0;
  if (splits && ranks > 0) group = {"split_batches", ranks};

  settings.set_default(kAccumulationKey, "1");
  if (ranks % group.size != 0) {
    problems.warn(settings.cite(group.key), fmt::format("this is not used, because {} cannot form groups of {}.",
                                                        counted(ranks, "rank"), group.size));
    group = {};
  }
  if (ranks > 0 && train_batch_size) {
    solve_batch_triangle(*train_batch_size, static_cast<int>(ranks / group.size), settings, problems);
  }
  if (ranks > 0 && has_global_batch) read_global_batch(settings, ranks / group.size, purpose, problems);
  if (ranks > 0 && fills_step) {
    constexpr int64_t kSwiftStep = 16;
    const int64_t micro_batch = settings.integer(kRowsKey) * ranks;
    settings.set_default(kAccumulationKey, std::to_string((kSwiftStep + micro_batch - 1) / micro_batch));
  }

  job.batch = read_batch(settings);
  job.batch.drop_uneven = is_swift;
  job.batch.shuffle = settings.text("train_sampling_strategy") != "sequential" &&
                      (is_swift ? settings.flag("train_dataloader_shuffle") : !settings.flag("disable_shuffling"));
  if (ranks > 0 && group.size > 1) share_rows(group, purpose, job, settings, problems);
  // In a block of one, a sample's KL row would be the sample itself.
  if (mismatches)
    job.data.mismatch_block = std::max<int64_t>(job.batch.rows_per_rank * job.batch.accumulation * ranks, 2);
  if (streams)
    job.data.streamed_samples = job.batch.samples_in(std::max<int64_t>(job.batch.max_steps, 1), std::max(ranks, 1));
  if (!job.batch.shuffle) settings.set_aside("group_by_length");
  if (job.batch.shuffle &&
      (settings.flag("group_by_length") || settings.text("train_sampling_strategy") == "group_by_length")) {
    job.batch.grouping = is_swift ? LengthGrouping::kMicroBatch : LengthGrouping::kRankStep;
  }
}

void read_sharding(Settings& settings, Job& job) {
  ZeroSettings& zero = job.zero;
  if (zero.stage.value_or(3) != 3) settings.set_aside("zero_hpz_partition_size");
  if (const int64_t ranks = settings.integer("zero_hpz_partition_size"); ranks > 1 && zero.shard_ranks == 0) {
    zero.shard_ranks = static_cast<int>(ranks);
  }
  for (const DType type : {DType::kFloat32, DType::kBFloat16, DType::kFloat16}) {
    if (settings.text("grad_accum_dtype") != name_of(type)) continue;
    zero.gradient_dtype = type;
    if (type == DType::kFloat32 || type == job.compute) return;
    settings.refuse("grad_accum_dtype",
                    fmt::format("{0} gradients need a {0} job. Set `{0}: true`, or use fp32.", name_of(type)));
  }
}

// Keys that most jobs can do without.
void refuse_what_would_change_the_result(Settings& settings, const Job& job) {
  if (job.predicts) {
    settings.refuse_ignored(
        "generation_config generation_num_beams eval_num_beams stop_words response_prefix structured_outputs_regex",
        "Remove it: an answer is drawn token by token, up to a stop token or max_new_tokens.");
  }
  if (job.predicts && job.data.streamed_samples > 0 && job.data.packing && job.data.val_size > 0) {
    settings.refuse("streaming", "with packing, the rows to answer cannot be held out. Give them as a data set.");
  }
}

std::string written(const Value& value) {
  if (value.is_scalar()) return value.text.empty() ? "\"\"" : value.text;
  std::vector<std::string> items;
  items.reserve(value.items.size());
  for (const Value& item : value.items) items.push_back((value.is_map() ? item.name + ": " : "") + written(item));
  return value.is_map() ? "{" + join(items) + "}" : join(items);
}

}  // namespace
}  // namespace config

Job load_job(const std::vector<std::string>& arguments, Purpose purpose, const RankCounter& count_ranks,
             Dialect dialect) {
  using namespace config;
  const bool is_swift = dialect != Dialect::kLlamaFactory;
  Problems problems;
  Settings settings(arguments, keys_of(dialect), problems);
  settings.report_unknown_keys(is_swift ? settings.flag("ignore_args_error") : allows_extra_arguments());
  if (is_swift) settings.set_default("learning_rate", settings.text("tuner_type") == "full" ? "1e-5" : "1e-4");
  adopt_accelerate_variables(settings, problems);
  read_accelerator_config(settings);
  const DeepSpeedSettings deepspeed = read_deepspeed(settings, problems);

  Job job;
  read_prediction(settings, job);
  if (is_swift) {
    read_swift_job(settings, purpose, dialect, job, problems);
  } else {
    read_llamafactory_job(settings, purpose, job, problems);
  }
  read_hub_access(settings, /*as_trainer=*/!is_swift, job.model);
  job.data.hub = {job.model.hub == Hub::kModelScope ? Hub::kModelScope : Hub::kHuggingFace, job.model.cache_dir,
                  job.model.hugging_face_token, job.model.modelscope_token};
  job.data.agent_template = settings.text("agent_template");
  if (!is_swift && settings.given("tool_format") != nullptr && job.data.agent_template.empty()) {
    job.data.agent_template = settings.text("tool_format") == "qwen" ? "hermes" : settings.text("tool_format");
  }
  if (settings.given("max_dropped_rows") != nullptr) job.data.max_dropped_rows = settings.number("max_dropped_rows");
  job.seed = settings.integer("seed");
  job.zero = deepspeed.zero;
  job.loss_scale = settings.given("deepspeed") != nullptr ? deepspeed.loss_scale : kTrainerLossScale;
  read_sharding(settings, job);

  const bool has_resources = read_resources(settings, purpose, job.resources);
  if (job.resources.offload_dir.empty()) job.resources.offload_dir = deepspeed.nvme_path;
  const auto ranks = [&] {
    try {
      // A preview has no steps, and must work on a machine with other ranks than the job's.
      return has_resources && purpose != Purpose::kPreview ? count_ranks(job.resources) : 0;
    } catch (const UserError& error) {
      problems.add(error.what());
      return 0;
    }
  };
  read_steps(deepspeed.train_batch_size, ranks, purpose, job, settings, problems);
  job.optimizer = read_optimizer(settings, deepspeed.has_optimizer);
  job.schedule = read_schedule(settings, deepspeed.schedule, problems);
  job.output = read_output(settings, problems);
  job.output.upload = read_upload(settings, job.output.dir, is_swift && job.model.hub != Hub::kHuggingFace);
  if (is_swift ? settings.text("acc_strategy") == "seq" : settings.flag("compute_accuracy")) {
    job.output.row_accuracy = is_swift ? "seq_acc" : "accuracy";
  }
  choose_rows_to_evaluate(settings, purpose, job);
  read_best_model(settings, job, problems);
  job.resume = read_resume(settings, job);
  refuse_what_would_change_the_result(settings, job);
  problems.throw_if_any();

  if (is_swift) {
    job.output.result_in_checkpoint = true;
    job.output.add_version = settings.flag("add_version");
    job.output.arguments_json = arguments_json(settings, job);
  }
  const auto record = [&job](std::string_view key, const Value& value) {
    job.origins.emplace(key, value.origin);
    job.given.emplace(key, printable(written(value)));
  };
  for (const auto& [key, value] : settings.all_given()) {
    if (settings.keys().find(key)->type != Type::kSecret) record(key, value);
  }
  for (const Value& value : deepspeed.fixed) record(value.name, value);
  settings.report_keys_without_effect();
  job.files = settings.files();
  job.notes = std::move(problems.notes);
  job.warnings = std::move(problems.warnings);
  return job;
}

std::string describe_keys(Dialect dialect) {
  const bool is_swift = dialect != Dialect::kLlamaFactory;
  return describe(config::keys_of(dialect)) +
         fmt::format(
             "Write a key in the job file, as key=value or as --key value; - may stand for _. Other keys of\n"
             "{} are reported as having no effect, or refused when they are switched on.\n",
             is_swift ? "ms-swift" : "LLaMA-Factory");
}

std::string describe_origins(const Job& job) {
  constexpr std::size_t kWidestValue = 40;  // A longer one pushes its own line out, not all of them.
  std::size_t key_width = 0;
  std::size_t value_width = 0;
  for (const auto& [key, value] : job.given) {
    key_width = std::max(key_width, key.size());
    if (value.size() <= kWidestValue) value_width = std::max(value_width, value.size());
  }
  std::string text;
  for (const auto& [key, value] : job.given) {
    text += fmt::format("{:<{}}  {:<{}}  {}\n", key, key_width, value, value_width, job.origins.at(key));
  }
  return text;
}

}  // namespace shardfit
