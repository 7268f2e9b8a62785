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
  EXPECT_THAT(refused("learning_rat: 1\npacking: true\ncutoff_len: many\ndataset: b\n", {"--overwrite_cache", "sed=1"}),
              AllOf(HasSubstr("5 problems"),
                    HasSubstr("job.yaml:6: learning_rat: there is no such key. Did you mean \"learning_rate\"?"),
                    HasSubstr("job.yaml:7: packing: true is not supported yet"),
                    HasSubstr("job.yaml:8: cutoff_len: expected a whole number"),
                    HasSubstr("job.yaml:9: dataset: this key is already set at"), HasSubstr("the command line: sed:")));
}

TEST_F(JobTest, EachMistakeGivesOneMessage) {
  const std::pair<std::string, const char*> mistakes[] = {
      {"eval_strategy: steps", "Add val_size"},
      {"do_eval: true", "Add val_size"},
      {"eval_strategy: steps\nval_size: x", ":7: val_size: expected"},
      {"eval_strategy: no\nevaluation_strategy: no", "already set"},
      {"val_size: 2.5", "whole number"},
      {"logging_steps: 0", "no interval"},
      {"num_train_epochs: 0", "nothing to train"},
      {"learning_rate: nan", "expected a number"},
      {"learning_rate: 1,5e-4", "expected a number"},
      {"adam_beta2: 1", "to below 1"},
      {"bf16: maybe", "true or false"},
      {"bf16: true\nfp16: true", "Switch one off"},
      {"stage: dpo", "not supported yet. Use sft"},
      {"optim: adamw_8bit", "not supported yet"},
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
  EXPECT_THAT(refused("hf_hub_token: secret"), AllOf(HasSubstr("HF_TOKEN"), Not(HasSubstr("secret"))));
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
              AllOf(HasSubstr("4 problems"), HasSubstr("do_train: true"), HasSubstr("output_dir")));
  EXPECT_THAT(bare(Purpose::kPlan), AllOf(HasSubstr("`finetuning_type: full`"), Not(HasSubstr("\n"))));
  EXPECT_THAT(refused("fp16: true"), HasSubstr("fp16 is not supported yet"));
  EXPECT_EQ(load("fp16: true", {}, Purpose::kPlan).compute, DType::kFloat16);
  EXPECT_THAT(refused("", {"--gpus", "8xH200"}), HasSubstr("`shardfit plan` only"));
  EXPECT_EQ(load("", {"--gpus", "8xH200", "--nodes", "4"}, Purpose::kPlan).resources.nodes, 4);
}

TEST_F(JobTest, KeysThatDoNothingAreReportedUnlessTheyAreOff) {
  const Job job = load(
      "overwrite_cache: true\nlora_rank: 16\npacking: false\nfsdp: ''\nlabel_smoothing_factor: 0.0\n"
      "mix_strategy: concat\nresume_from_checkpoint: null\nplot_loss: true\nreport_to: wandb\n");
  EXPECT_THAT(job.notes, ElementsAre("These keys have no effect: overwrite_cache, lora_rank."));
  EXPECT_THAT(job.warnings, ElementsAre(HasSubstr(":13: plot_loss"), HasSubstr("wandb")));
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

std::string key_tables() {
  const auto code = [](std::string_view text) { return text.empty() ? "" : "`" + std::string(text) + "`"; };
  std::string text;
  for (const config::Section& section : config::honoured_keys()) {
    text += "\n### " + std::string(section.title) + "\n\n| Key | Default | Meaning |\n|---|---|---|\n";
    for (const config::Key& key : section.keys) {
      text += "| " + code(key.name) + " | " + code(key.fallback) + " | " + full_meaning(key) + " |\n";
    }
  }
  const auto add_groups = [&](std::span<const config::KeyGroup> groups, config::Role role) {
    for (const config::KeyGroup& group : groups) {
      Words names;
      for (const config::Key& key : keys_of(group, role)) {
        const bool shows_default =
            role == config::Role::kUnsupported && !key.fallback.empty() && key.fallback != "false";
        names.push_back(code(key.name) + (shows_default ? " (other than " + std::string(key.fallback) + ")" : ""));
      }
      text += "| " + join(names) + " | " + std::string(group.explanation) + " |\n";
    }
  };
  text += "\n### Refused when switched on\n\n| Keys | Instead |\n|---|---|\n";
  add_groups(config::unsupported_keys(), config::Role::kUnsupported);
  text += "\n### Without effect\n\n| Keys | Why |\n|---|---|\n";
  add_groups(config::no_effect_keys(), config::Role::kNoEffect);
  return text;
}

TEST(KeyTable, GivesTheHelpAndTheManual) {
  EXPECT_THAT(describe_keys(), testing::ContainsRegex("\n  learning_rate +The peak rate. Default: 5e-5.\n"));
  const Path manual = shared_dir().parent_path().parent_path() / "docs/settings.md";
  const std::string page = read_file(manual);
  const std::string fresh = page.substr(0, page.find("-->\n") + 4) + key_tables();
  if (environment("SHARDFIT_UPDATE_DOCS")) write_file(manual, fresh);
  EXPECT_TRUE(read_file(manual) == fresh) << "Run this test with SHARDFIT_UPDATE_DOCS=1 to rewrite " << manual;
}

}  // namespace
}  // namespace shardfit::test
