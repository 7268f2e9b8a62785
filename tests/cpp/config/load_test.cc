#include <fstream>

#include "base/text.h"
#include "config/keys.h"
#include "jobs.h"

namespace shardfit::test {
namespace {

using Unit = Cadence::Unit;

TEST_F(JobTest, DefaultsAreLlamaFactorys) {
  const Job job = load("");
  EXPECT_EQ(job.data.cutoff_len, 2048);
  EXPECT_EQ(job.batch.rows_per_rank, 8);
  EXPECT_EQ(job.batch.epochs, 3);
  EXPECT_EQ(job.batch.max_steps, 0);
  EXPECT_EQ(job.batch.shuffle_seed, 42);
  EXPECT_EQ(job.optimizer.learning_rate, 5e-5);
  EXPECT_EQ(job.optimizer.beta2, 0.999);
  EXPECT_EQ(job.optimizer.max_grad_norm, 1);
  EXPECT_EQ(job.schedule.type, "linear");
  EXPECT_EQ(job.compute, DType::kFloat32);
  EXPECT_EQ(job.output.evaluate.unit, Unit::kNever);
  EXPECT_EQ(job.output.save.steps, 500);
  EXPECT_TRUE(job.resources.recompute);
  EXPECT_FALSE(job.zero.stage || job.data.default_system || job.data.max_samples || job.resources.nproc);
  EXPECT_THAT(job.notes, IsEmpty());
  EXPECT_THAT(job.warnings, IsEmpty());
}

TEST_F(JobTest, YamlIsReadAsPeopleWriteIt) {
  const Job job = load(
      "learning_rate: 1e-4  # peak\nsave_strategy: no\ncutoff_len: null\nwarmup_steps: 0.1\nmax_samples: 10_000\n"
      "default_system: ''\nevaluation_strategy: steps\nval_size: 20\nlogging_steps: &n 7\nseed: *n\ndata_seed: 9\n"
      "report_to: []\nlr_scheduler_kwargs: {}\nbf16: True\n");
  EXPECT_EQ(job.optimizer.learning_rate, 1e-4);
  EXPECT_EQ(job.output.save.unit, Unit::kNever);
  EXPECT_EQ(job.data.cutoff_len, 2048);
  EXPECT_EQ(job.schedule.warmup_steps, 0);
  EXPECT_EQ(job.schedule.warmup_ratio, 0.1);
  EXPECT_EQ(job.data.max_samples, 10000);
  EXPECT_EQ(job.data.default_system, "");
  EXPECT_EQ(job.output.evaluate.steps, 7);
  EXPECT_TRUE(job.output.evaluate_at_end);
  EXPECT_EQ(job.data.split_seed, 7);
  EXPECT_EQ(job.batch.shuffle_seed, 9);
  EXPECT_EQ(job.compute, DType::kBFloat16);
  EXPECT_EQ(job.origins.at("eval_strategy"), (dir_.path() / "job.yaml:12").string());
}

TEST_F(JobTest, EncodingsLineEndsAndJsonGiveTheSameJob) {
  const auto system_of = [&](const std::string& name, const std::string& content) {
    return load_job({dir_.write(name, content), "model_name_or_path=m", "dataset=a"}, Purpose::kPreview, eight_ranks)
        .data.default_system;
  };
  const std::u16string wide = u"\uFEFFseed: 1\r\ndefault_system: é 你 😀\r\n";
  EXPECT_EQ(system_of("a.yaml", "\xEF\xBB\xBFseed: 1\r\ndefault_system: é 你 😀\r\n"), "é 你 😀");
  EXPECT_EQ(system_of("b.yaml", "seed: 1\rdefault_system: é 你 😀"), "é 你 😀");
  EXPECT_EQ(system_of("c.yaml", {reinterpret_cast<const char*>(wide.data()), wide.size() * 2}), "é 你 😀");
  EXPECT_EQ(system_of("yaml.json", "default_system: a {b}\n"), "a {b}");
  EXPECT_EQ(system_of("json.yaml", "{\n\t\"default_system\": \"a\", // b\n}"), "a");
  EXPECT_EQ(system_of("d.json", R"({"seed": 1, "default_system": "\u00e9 你 \ud83d\ude00"})"), "é 你 😀");
  EXPECT_EQ(system_of("e.json", R"({"default_system": "a // b \" # c ,]",})"), "a // b \" # c ,]");
  EXPECT_EQ(system_of("lr=1.yaml", "---\ndefault_system: |\n  a: b\n...\n"), "a: b\n");
}

TEST_F(JobTest, TheCommandLineWinsInEveryForm) {
  const Job job =
      load("cutoff_len: 10\nseed: 1\noverwrite_output_dir: true\nmax_samples: 5\n", {"--bf16",
                                                                                     "cutoff_len=20",
                                                                                     "--learning-rate",
                                                                                     "2e-5",
                                                                                     "--seed=2",
                                                                                     "--seed",
                                                                                     "3",
                                                                                     "--no_overwrite_output_dir",
                                                                                     "--logging_first_step",
                                                                                     "--save_only_model",
                                                                                     "no",
                                                                                     "max_samples=null",
                                                                                     "--max_steps",
                                                                                     "-1",
                                                                                     "--dataset",
                                                                                     "b, c",
                                                                                     "--default_system",
                                                                                     "x=y",
                                                                                     "--flash_attn",
                                                                                     "--device-memory",
                                                                                     "1GiB,2GB",
                                                                                     "--host-memory=3GiB",
                                                                                     "--placement",
                                                                                     "exact",
                                                                                     "--offload-dir",
                                                                                     "disk",
                                                                                     "--nproc",
                                                                                     "2",
                                                                                     "--use_cpu"});
  EXPECT_EQ(job.compute, DType::kBFloat16);
  EXPECT_EQ(job.data.cutoff_len, 20);
  EXPECT_EQ(job.optimizer.learning_rate, 2e-5);
  EXPECT_EQ(job.seed, 3);
  EXPECT_FALSE(job.output.overwrite || job.output.save_only_model || job.data.max_samples);
  EXPECT_TRUE(job.output.log_first_step && job.resources.exact_placement);
  EXPECT_THAT(job.data.datasets, ElementsAre("b", "c"));
  EXPECT_EQ(job.data.default_system, "x=y");
  EXPECT_THAT(job.resources.device_memory, ElementsAre(gib(1), Bytes{2'000'000'000}));
  EXPECT_EQ(job.resources.host_memory, gib(3));
  EXPECT_EQ(job.resources.offload_dir, "disk");
  EXPECT_EQ(job.resources.device, DeviceKind::kCpu);
  EXPECT_EQ(job.origins.at("cutoff_len"), "the command line");
}

TEST_F(JobTest, AllProblemsComeInOneMessageWithTheirPlaces) {
  EXPECT_THAT(
      refused("learning_rat: 1\nuse_dora: true\ncutoff_len: many\ndataset: b\n", {"--overwrite_cache", "sed=1"}),
      AllOf(HasSubstr("5 problems"),
            HasSubstr("job.yaml:6: learning_rat: there is no such key. Did you mean \"learning_rate\"?"),
            HasSubstr("job.yaml:7: use_dora: true is not supported yet"),
            HasSubstr("job.yaml:8: cutoff_len: expected a whole number"),
            HasSubstr("job.yaml:9: dataset: this key is already set at"), HasSubstr("the command line: sed:")));
}

TEST_F(JobTest, EachMistakeGivesOneMessage) {
  const std::pair<std::string, const char*> mistakes[] = {
      {"eval_strategy: steps", "Add val_size"},
      {"do_eval: true", "Add val_size"},
      {"eval_strategy: steps\nval_size: x", ":7: val_size: expected"},
      {"eval_strategy: no\nevaluation_strategy: epoch", "already set"},
      {"val_size: 2.5", "whole number"},
      {"logging_steps: 0", "no interval"},
      {"num_train_epochs: 0", "nothing to train"},
      {"learning_rate: nan", "expected a number"},
      {"learning_rate: 1,5e-4", "expected a number"},
      {"adam_beta2: 1", "to below 1"},
      {"bf16: maybe", "true or false"},
      {"bf16: true\nfp16: true", "Switch one off"},
      {"stage: ppo", "PPO is not supported"},
      {"load_best_model_at_end: true", "load_best_model_at_end: this follows the evaluations"},
      {"resume_from_checkpoint: [a, b]", "expected true or a checkpoint's folder"},
      {"early_stopping_steps: 3", "early_stopping_steps: this follows the evaluations"},
      {"save_strategy: best", "save_strategy: this follows the evaluations"},
      {"val_size: 2\ndo_predict: true\neval_num_beams: 4", "eval_num_beams: this is not supported"},
      {"accelerator_config: {gradient_accumulation_kwargs: {num_steps: 0}}", "num_steps"},
      {"grad_accum_dtype: bf16", "need a bf16 job"},
      {"train_type: lora", "a key of ms-swift"},
      {"adapter_name_or_path: a", "an adapter needs lora"},
      {"eval_dataset: b\nval_size: 0.1", "Remove one of the two"},
      {"train_on_prompt: true\nmask_history: true", "Switch one off"},
      {"stage: pt\nneat_packing: true", "this is for conversations"},
      {"mix_strategy: interleave_over\ninterleave_probs: 0.5,0.5", "2 numbers for 1 data set"},
      {"mix_strategy: interleave_over\ninterleave_probs: 0.5", "add up to 0.5"},
      {"template_user: 'U: {x}'", "template_assistant: a template of your own needs this key"},
      {"template_user: U\ntemplate_assistant: '{x}'", "this has no {x}"},
      {"lora_r: 8", "Did you mean \"lora_rank\""},
      {"wandb_project: a", "WANDB_PROJECT"},
      {"num_train_epochs: 8000000000", "end the run with max_steps"},
      {"rope_scaling: ntk", "linear, dynamic, yarn or llama3"},
      {"rope_scaling: {factor: 2}", "as its rope_type"},
      {"rope_scaling: {type: yarn, factor: 0.5}", "its factor must be"},
      {"lr_scheduler_type: greedy", "not supported yet"},
      {"optim: adamw_torch_8bit", "not supported yet"},
      {"ignore_pad_token_for_loss: false", "false is not supported yet"},
      {"lr_scheduler_type: cosin", "Did you mean \"cosine\""},
      {"lr_scheduler_type: cosine\nlr_scheduler_kwargs:\n  num_cycle: 2", ":8: num_cycle: the schedule cosine has no"},
      {"lr_scheduler_type: cosine_with_min_lr", "exactly one of"},
      {"lr_scheduler_type: polynomial\nlr_scheduler_kwargs: {lr_end: 1}", "would rise"},
      {"lr_scheduler_type: reduce_lr_on_plateau", "Set eval_strategy"},
      {"lr_scheduler_kwargs: '{\"a\": '", "a map of parameters"},
      {"device_memory: 24", "with units"},
      {"device_memory: 1GiB,1GiB\nnproc: 3", "2 sizes"},
      {"device: cuda\nuse_cpu: true", "Remove one"},
      {"template: [a", "not valid YAML"},
      {"template: \"a\nseed: 1\n", "quote is never closed"},
      {"template: a\n  seed: 1", "job.yaml:7: this is not valid YAML"},
      {"template: caf\xE9", "job.yaml:6: this text is not UTF-8"},
      {"seed:\u00A01\nbf16: true", "job.yaml:6: this is not valid YAML: the key has a no-break space"},
      {"seed:1\nbf16: true", "job.yaml:6: this is not valid YAML: the key has no space"},
      {"---\nseed: 1", "second YAML document"},
      {"a: &a [*a]", "its own anchor"},
      {"a: " + std::string(100, '[') + std::string(100, ']'), "too large"},
      {"a: &a [1,1,1,1,1,1,1,1,1,1,1]\nb: &b [*a,*a,*a,*a,*a,*a,*a,*a,*a,*a,*a]\n"
       "c: &c [*b,*b,*b,*b,*b,*b,*b,*b,*b,*b,*b]\nd: [*c,*c,*c,*c,*c,*c,*c,*c,*c,*c,*c]",
       "too large"},
  };
  for (const auto& [lines, message] : mistakes) {
    EXPECT_THAT(refused(lines), AllOf(HasSubstr(message), HasSubstr("job.yaml"), Not(HasSubstr("\n")))) << lines;
  }
  EXPECT_THAT(refused("", {"--seed"}), HasSubstr("--seed needs a value"));
  EXPECT_THAT(refused("", {"--dataset", "a", "b"}), HasSubstr("\"b\" belongs to no key"));
  for (const char* content : {"", ",", "- a", "text", "zero_optimization: {stage: 3}"}) {
    EXPECT_THAT(refusal([&] { load_job({dir_.write("x.yaml", content)}, Purpose::kPlan, eight_ranks); }),
                HasSubstr("x.yaml"));
  }
}

TEST_F(JobTest, ThePurposeDecidesWhatIsRequired) {
  const auto bare = [](Purpose purpose) {
    return refusal([&] { load_job({"model_name_or_path=m"}, purpose, eight_ranks); });
  };
  EXPECT_THAT(bare(Purpose::kTrain),
              AllOf(HasSubstr("3 problems"), HasSubstr("do_train: true"), HasSubstr("output_dir")));
  EXPECT_EQ(bare(Purpose::kPlan), "");
  EXPECT_THAT(refused("", {"--gpus", "8xH200"}), HasSubstr("`shardfit plan` only"));
  EXPECT_EQ(load("", {"--gpus", "8xH200", "--nodes", "4"}, Purpose::kPlan).resources.nodes, 4);
}

TEST_F(JobTest, KeysThatDoNothingAreReportedUnlessTheyAreOff) {
  const Job job = load(
      "tf32: true\nlora_rank: 16\nuse_dora: false\nfsdp: ''\nlabel_smoothing_factor: 0.0\n"
      "mix_strategy: concat\nresume_from_checkpoint: null\nsave_on_each_node: true\nreport_to: neptune\n");
  EXPECT_THAT(job.notes, ElementsAre("These keys have no effect: tf32, lora_rank."));
  EXPECT_THAT(job.warnings, ElementsAre(HasSubstr(":13: save_on_each_node"), HasSubstr("neptune")));
}

TEST_F(JobTest, TheTrainersNewerKeysAreHonoured) {
  const Job job = load(
      "comment: mine\ndisable_gradient_checkpointing: true\nactivation_checkpointing: true\ngradient_checkpointing: "
      "null\ntrain_sampling_strategy: sequential\ntp_size: 2\naccelerator_config: {dispatch_batches: false}\n"
      "max_dropped_rows: 0.9\nagent_template: hermes");
  EXPECT_TRUE(job.resources.recompute);
  EXPECT_FALSE(job.batch.shuffle);
  EXPECT_EQ(job.batch.rows_per_rank, 4);
  EXPECT_EQ(job.data.max_dropped_rows, 0.9);
  EXPECT_EQ(job.data.agent_template, "hermes");
  EXPECT_THAT(job.warnings, IsEmpty());
}

TEST_F(JobTest, AcceleratesVariablesApplyWhereTheJobIsSilent) {
  {
    const Variable precision("ACCELERATE_MIXED_PRECISION", "fp8");
    EXPECT_THAT(refused(""), HasSubstr("ACCELERATE_MIXED_PRECISION: expected no, bf16 or fp16"));
  }
  const Variable precision("ACCELERATE_MIXED_PRECISION", "bf16");
  EXPECT_EQ(load("").compute, DType::kBFloat16);
  EXPECT_EQ(load("bf16: false").compute, DType::kBFloat16);  // As in the Trainer, whose saved jobs all say so.
  EXPECT_EQ(load("fp16: true").compute, DType::kFloat16);
  EXPECT_THAT(refused("deepspeed: {bf16: {enabled: false}}"), HasSubstr("ACCELERATE_MIXED_PRECISION"));

  const Variable cpu("ACCELERATE_USE_CPU", "true");
  const Variable deepspeed("ACCELERATE_USE_DEEPSPEED", "true");
  const Variable file("ACCELERATE_DEEPSPEED_CONFIG_FILE", dir_.write("ds.json", R"({"gradient_clipping": 3})").c_str());
  EXPECT_EQ(load("").resources.device, DeviceKind::kCpu);
  EXPECT_EQ(load("").optimizer.max_grad_norm, 3);
  EXPECT_EQ(load("deepspeed: zero2").optimizer.max_grad_norm, 1);
}

TEST_F(JobTest, LoraIsTheDefaultMethodWithAlphaTwiceTheRank) {
  const TuningSettings plain = load("lora_rank: 32", {"finetuning_type=null"}).tuning;
  EXPECT_EQ(plain.method, Method::kLora);
  EXPECT_EQ(plain.lora_alpha, 64);
  EXPECT_EQ(plain.lora_dropout, 0);
  EXPECT_THAT(plain.lora_targets, IsEmpty());

  const TuningSettings tuning =
      load(
          "lora_alpha: 3\nlora_target: q_proj, v_proj\nadditional_target: norm\nuse_rslora: true\nloraplus_lr_ratio: "
          "16\n"
          "adapter_name_or_path: a,b\nadapter_folder: c\ncreate_new_adapter: true\nadd_tokens: t",
          {"finetuning_type=lora"})
          .tuning;
  EXPECT_EQ(tuning.lora_alpha, 3);
  EXPECT_EQ(tuning.lora_b_rate, 16);
  EXPECT_TRUE(tuning.rank_stabilized && tuning.create_new_adapter);
  EXPECT_THAT(tuning.lora_targets, ElementsAre("q_proj", "v_proj"));
  EXPECT_THAT(tuning.trained_whole, ElementsAre("norm"));
  EXPECT_THAT(tuning.adapters, ElementsAre("a/c", "b/c"));

  const Job grown = load("new_special_tokens: <a>,<b>", {"finetuning_type=lora"});
  EXPECT_THAT(grown.data.added_special_tokens, ElementsAre("<a>", "<b>"));
  EXPECT_THAT(grown.tuning.trained_whole, ElementsAre("all-embedding", "lm_head"));
}

TEST_F(JobTest, FreezingTakesOldAndNewSpellings) {
  const Job job =
      load("num_layer_trainable: -3\nfreeze_trainable_modules: mlp\nfreeze_extra_modules: norm\nlora_rank: 4",
           {"finetuning_type=freeze"});
  EXPECT_EQ(job.tuning.method, Method::kFreeze);
  EXPECT_EQ(job.tuning.trained_layers, -3);
  EXPECT_THAT(job.tuning.trained_modules, ElementsAre("mlp"));
  EXPECT_THAT(job.tuning.trained_whole, ElementsAre("norm"));
  EXPECT_THAT(job.notes, ElementsAre("These keys have no effect: lora_rank."));
}

TEST_F(JobTest, PretrainingPacksUnlessToldNotTo) {
  const DataSettings data = load("stage: pt").data;
  EXPECT_EQ(data.task, Task::kPretrain);
  EXPECT_TRUE(data.packing);
  EXPECT_FALSE(data.packing_written || load("stage: pt\npacking: false").data.packing || load("").data.packing);
  const DataSettings neat = load("neat_packing: true").data;
  EXPECT_TRUE(neat.packing && neat.packing_written && neat.neat_packing);
  EXPECT_EQ(neat.cutoff_len, 2048);
}

TEST_F(JobTest, DataKeysReachTheJob) {
  const Job job = load(
      "eval_dataset: c\ndo_eval: true\nmix_strategy: interleave_under\ninterleave_probs: 0.25,0.75\nmask_history: "
      "true\n"
      "enable_thinking: false\ndisable_shuffling: true\noverwrite_cache: true\ntemplate: qwen25\n"
      "template_user: \"U: {x}\\n\"\ntemplate_assistant: '{x}<end>'\ntemplate_stop: <end>",
      {"dataset=a,b"});
  EXPECT_THAT(job.data.evaluation_datasets, ElementsAre("c"));
  EXPECT_EQ(job.data.mixing, Mixing::kInterleaveUnder);
  EXPECT_THAT(job.data.interleave_probabilities, ElementsAre(0.25, 0.75));
  EXPECT_TRUE(job.data.mask_history && job.data.overwrite_cache);
  EXPECT_FALSE(job.data.enable_thinking || job.batch.shuffle);
  EXPECT_EQ(job.data.template_name, "");
  EXPECT_THAT(job.data.custom_template,
              testing::Optional(testing::FieldsAre("{x}", "U: {x}\n", "{x}<end>", "", "<end>")));
}

TEST_F(JobTest, AGlobalBatchSizeSetsTheAccumulationOrIsCheckedAgainstIt) {
  const Job job = load("global_batch_size: 96");
  EXPECT_EQ(job.batch.accumulation, 6);
  EXPECT_THAT(job.warnings, IsEmpty());
  EXPECT_THAT(load("global_batch_size: 96\ngradient_accumulation_steps: 3").warnings,
              ElementsAre(HasSubstr("a step has 48 samples")));
  EXPECT_THAT(refused("global_batch_size: 40"), HasSubstr("a step has 32 samples"));
}

TEST_F(JobTest, ExtraKeysMayBeAllowedButAreStillNamed) {
  const Variable allow("ALLOW_EXTRA_ARGS", "1");
  EXPECT_THAT(load("learning_rat: 1").warnings,
              ElementsAre(AllOf(HasSubstr(":6: learning_rat"), HasSubstr("Did you mean"))));
  EXPECT_THAT(refused("use_dora: true"), HasSubstr("not supported"));
}

TEST_F(JobTest, OriginsShowEachValueAndItsPlace) {
  const std::string text = describe_origins(load("cutoff_len: 10\nhf_hub_token: secret", {"--seed", "3"}));
  EXPECT_THAT(text, AllOf(testing::ContainsRegex("cutoff_len +10 +/.*job.yaml:6\n"),
                          testing::ContainsRegex("seed +3 +the command line\n"), Not(HasSubstr("secret"))));
}

TEST_F(JobTest, PathsPreferTheWorkingFolderThenTheJobFiles) {
  for (const char* file : {"jobs/rows/x", "jobs/model/x", "jobs/both/x", "both/x"}) dir_.write(file, "");
  dir_.write("jobs/job.yaml", kFiveLines);
  const Path before = std::filesystem::current_path();
  std::filesystem::current_path(dir_.path());
  const Job beside =
      load_job({"jobs/job.yaml", "dataset_dir=rows", "model_name_or_path=model"}, Purpose::kTrain, eight_ranks);
  const Job here = load_job({"jobs/job.yaml", "dataset_dir=both"}, Purpose::kTrain, eight_ranks);
  std::filesystem::current_path(before);
  EXPECT_EQ(beside.data.dir, "jobs/rows");
  EXPECT_EQ(beside.model.name_or_path, "jobs/model");
  EXPECT_EQ(here.data.dir, "both");
  EXPECT_EQ(here.model.name_or_path, "org/model");
  EXPECT_EQ(here.output.dir, "out");
}

TEST(SharedJobs, EveryFullTuningCaseAndBenchmarkLoads) {
  SKIP_WITHOUT_SHARED();
  for (const char* name : {"mixed", "short", "single", "accumulate"}) {
    const Job job = load_job({shared_dir() / "bench" / (name + std::string(".yaml")), "output_dir=out"},
                             Purpose::kTrain, eight_ranks);
    EXPECT_TRUE(std::filesystem::exists(job.data.dir / "dataset_info.json")) << name;
  }
  const auto plan = [](const Words& words) { return load_job(words, Purpose::kPlan, eight_ranks); };
  const Path cases = shared_dir() / "cases";
  EXPECT_EQ(plan({cases / "llama70b.yaml"}).zero.parameter_tier, Tier::kHost);
  EXPECT_EQ(plan({cases / "chatglm6b.yaml"}).compute, DType::kFloat16);
  const Job qwen = plan({cases / "qwen7b.yaml"});
  EXPECT_EQ(qwen.compute, DType::kBFloat16);
  EXPECT_EQ(qwen.batch.accumulation, 16);
  EXPECT_EQ(qwen.optimizer.learning_rate, 2e-5);
  EXPECT_EQ(qwen.schedule.type, "WarmupDecayLR");
  EXPECT_THAT(qwen.notes, ElementsAre(HasSubstr("activation_checkpointing")));

  Words words;
  std::ifstream file(cases / "qwen1_8b.args");
  for (std::string word; file >> word;) words.push_back(word);
  words.emplace_back("--bf16");
  EXPECT_EQ(plan(words).output.save.unit, Unit::kEpoch);
  words.back() = "--fp16";
  words.insert(words.end(), {"--deepspeed", cases / "zero3_fp16.deepspeed.json"});
  EXPECT_EQ(plan(words).zero.stage, 3);
}

std::string code(std::string_view text) { return text.empty() ? "" : "`" + std::string(text) + "`"; }

// The keys of `table` that `told` does not have in the same form.
std::string key_tables(const std::string& heading, const config::KeyTable& table, const config::KeyTable& told) {
  using config::Role;
  const auto is_new = [&](const config::Key& key) {
    const config::Key* old = told.find(key.name);
    return old == nullptr || old->fallback != key.fallback || full_meaning(*old) != full_meaning(key);
  };
  std::string text = "\n## " + heading + "\n";
  for (const config::Section& section : table.sections) {
    std::string rows;
    for (const config::Key& key : section.keys) {
      if (is_new(key)) rows += "| " + code(key.name) + " | " + code(key.fallback) + " | " + full_meaning(key) + " |\n";
    }
    if (rows.empty()) continue;
    text += "\n### " + std::string(section.title) + "\n\n| Key | Default | Meaning |\n|---|---|---|\n";
    text += rows;
  }
  const std::pair<Role, const char*> roles[] = {{Role::kUnsupported, "Refused when switched on\n\n| Keys | Instead |"},
                                                {Role::kNotDone, "A warning when switched on\n\n| Keys | Instead |"},
                                                {Role::kNoEffect, "Without effect\n\n| Keys | Why |"}};
  for (const auto& [role, header] : roles) {
    std::string rows;
    for (const config::KeyGroup& group : table.groups) {
      Words names;
      for (const config::Key& key : group.keys()) {
        if (group.role != role || !is_new(key)) continue;
        const bool shows_default = role != Role::kNoEffect && !key.fallback.empty() && key.fallback != "false";
        names.push_back(code(key.name) + (shows_default ? " (other than " + std::string(key.fallback) + ")" : ""));
      }
      if (!names.empty()) rows += "| " + join(names) + " | " + std::string(group.explanation) + " |\n";
    }
    if (!rows.empty()) text += std::string("\n### ") + header + "\n|---|---|\n" + rows;
  }
  return text;
}

std::string key_tables() {
  config::KeyTable shared = config::trainer_keys();
  shared.index();
  return key_tables("Keys that both share, with the defaults of `train`", shared, {}) +
         key_tables("Keys of `train`", config::keys_of(Dialect::kLlamaFactory), shared) +
         key_tables("Keys and defaults of `sft`", config::keys_of(Dialect::kSwift), shared) +
         key_tables("Where `pt` differs from `sft`", config::keys_of(Dialect::kSwiftPretrain),
                    config::keys_of(Dialect::kSwift)) +
         key_tables("Where `rlhf` differs from `sft`", config::keys_of(Dialect::kSwiftRlhf),
                    config::keys_of(Dialect::kSwift)) +
         key_tables("Keys of `export`", config::export_keys(), {});
}

TEST(KeyTable, GivesTheHelpAndTheManual) {
  EXPECT_THAT(describe_keys(), testing::ContainsRegex("\n  learning_rate +The peak rate. Default: 5e-5.\n"));
  const Path manual = test::source_dir() / "docs/settings.md";
  const std::string page = read_file(manual);
  const std::string fresh = page.substr(0, page.find("-->\n") + 4) + key_tables();
  if (environment("SHARDFIT_UPDATE_DOCS")) write_file(manual, fresh);
  EXPECT_TRUE(read_file(manual) == fresh) << "Run this test with SHARDFIT_UPDATE_DOCS=1 to rewrite " << manual;
}

}  // namespace
}  // namespace shardfit::test
