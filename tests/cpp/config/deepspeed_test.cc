#include <rapidcheck.h>

#include "jobs.h"

namespace shardfit::test {
namespace {

class DeepSpeedTest : public JobTest {
 protected:
  Job with(const std::string& json, const std::string& lines = "", Purpose purpose = Purpose::kTrain) {
    dir_.write("ds.json", json);
    return load(lines, {"deepspeed=ds.json"}, purpose);
  }
  std::string refused_with(const std::string& json, const std::string& lines = "") {
    return refusal([&] { with(json, lines); });
  }
};

TEST_F(DeepSpeedTest, AutoTakesTheJobsValueAndALiteralBeatsADefault) {
  const Job job = with(R"({ // A comment.
    "_comment": "a", "_comment": "b", "gradient_accumulation_steps": 4, "train_micro_batch_size_per_gpu": "auto",
    "gradient_clipping": "auto", /* more */ "bf16": {"enabled": true}, "steps_per_print": 5,
    "optimizer": {"type": "Adam", "params": {"lr": "auto", "betas": [0.8, 0.95], "eps": "auto", "weight_decay": 0.1}},
    "zero_optimization": {"stage": "3", "overlap_comm": true,},})",
                       "per_device_train_batch_size: 3\nlearning_rate: 1e-4\nmax_grad_norm: 2\nweight_decay: 1e-1");
  EXPECT_EQ(job.batch.rows_per_rank, 3);
  EXPECT_EQ(job.batch.accumulation, 4);
  EXPECT_EQ(job.optimizer.max_grad_norm, 2);
  EXPECT_EQ(job.optimizer.learning_rate, 1e-4);
  EXPECT_EQ(job.optimizer.beta1, 0.8);
  EXPECT_EQ(job.optimizer.beta2, 0.95);
  EXPECT_TRUE(job.optimizer.decay_everything);
  EXPECT_EQ(job.compute, DType::kBFloat16);
  EXPECT_EQ(job.zero.stage, 3);
  EXPECT_THAT(job.files, ElementsAre(dir_.path() / "job.yaml", dir_.path() / "ds.json"));
  EXPECT_EQ(job.origins.at("bf16"), (dir_.path() / "ds.json:3").string());
  EXPECT_THAT(job.notes, ElementsAre(HasSubstr("no effect: steps_per_print, overlap_comm.")));
  EXPECT_THAT(job.warnings, IsEmpty());
}

TEST_F(DeepSpeedTest, ExplicitValuesThatDisagreeAreBothNamed) {
  EXPECT_THAT(refused_with("{\n\"gradient_clipping\": 0.5\n}", "max_grad_norm: 1.0"),
              AllOf(HasSubstr("ds.json:2: gradient_clipping: this is 0.5, but max_grad_norm is 1.0 at"),
                    HasSubstr("job.yaml:6")));
  EXPECT_THAT(refused_with(R"({"optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
                               "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 2e-4}}})"),
              AllOf(HasSubstr("optimizer.params.lr"), HasSubstr("scheduler.params.warmup_max_lr")));
}

TEST_F(DeepSpeedTest, TheBatchTriangleHoldsOrTheJobIsRefused) {
  EXPECT_TRUE(rc::check([this] {
    const int total = *rc::gen::inRange(1, 50);
    const int ranks = *rc::gen::inRange(1, 4);
    const int rows = *rc::gen::inRange(0, 4);  // 0: not given.
    const int accumulation = *rc::gen::inRange(0, 4);
    const auto text = [](int value) { return value == 0 ? "null" : std::to_string(value); };
    const std::string json =
        "{\"train_batch_size\": " + text(total) + ", \"gradient_accumulation_steps\": " + text(accumulation) + "}";
    const std::string lines = "nproc: " + text(ranks) + "\nper_device_train_batch_size: " + text(rows);

    for (int g = 1; g <= total; ++g) {  // The solution with the least accumulation.
      const int m = total / g / ranks;
      if (m * g * ranks != total || (rows != 0 && m != rows) || (accumulation != 0 && g != accumulation)) continue;
      const Job job = with(json, lines);
      RC_ASSERT(job.batch.rows_per_rank == m && job.batch.accumulation == g);
      return;
    }
    RC_ASSERT(refused_with(json, lines).find("ds.json:1: train_batch_size") != std::string::npos);
  }));
}

TEST_F(DeepSpeedTest, RanksAreNotCountedFromBrokenResources) {
  EXPECT_THAT(refused_with(R"({"train_batch_size": 7})", "nproc: two"), Not(HasSubstr("train_batch_size")));
  EXPECT_EQ(times_counted_, 0);
}

TEST_F(DeepSpeedTest, WhatABlockLeavesOutIsTheJobsValueOrElseDeepSpeedsDefault) {
  const Job job = with(R"({"optimizer": {"type": "AdamW", "params": {"torch_adam": true}}})", "adam_beta2: 0.95");
  EXPECT_EQ(job.optimizer.learning_rate, 1e-3);
  EXPECT_EQ(job.optimizer.beta2, 0.95);
  EXPECT_EQ(job.optimizer.weight_decay, 0.01);
  EXPECT_THAT(job.warnings, ElementsAre(HasSubstr("no lr"), HasSubstr("0.01")));
  EXPECT_THAT(job.notes, ElementsAre(HasSubstr("adam_beta2 is 0.95")));

  const std::string schedule = R"({"scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 9}}})";
  const Job decay = with(schedule, "lr_scheduler_type: cosine");
  EXPECT_EQ(decay.schedule.type, "WarmupDecayLR");
  EXPECT_EQ(decay.schedule.warmup_steps, 1000);
  EXPECT_EQ(decay.schedule.numbers.at("total_num_steps"), 9);
  EXPECT_EQ(decay.optimizer.learning_rate, 1e-3);
  EXPECT_EQ(decay.batch.max_steps, 0);
  EXPECT_FALSE(decay.optimizer.decay_everything);
  EXPECT_THAT(decay.warnings, testing::SizeIs(3));

  const Job given = with(schedule, "learning_rate: 1e-5\nwarmup_ratio: 0.1");
  EXPECT_EQ(given.optimizer.learning_rate, 1e-5);
  EXPECT_EQ(given.schedule.warmup_steps, 0);
  EXPECT_EQ(given.schedule.warmup_ratio, 0.1);

  const Job peak = with(R"({"optimizer": {"type": "AdamW"}, "scheduler": {"type": "WarmupLR",
                            "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}}})",
                        "warmup_ratio: 0.1");
  EXPECT_EQ(peak.optimizer.learning_rate, 5e-5);
  EXPECT_EQ(peak.schedule.warmup_ratio, 0.1);
  EXPECT_THAT(peak.schedule.numbers, IsEmpty());
}

TEST_F(DeepSpeedTest, OffloadIsReadInOldAndNewSpellings) {
  const Job job = with(R"({"data_types": {"grad_accum_dtype": "fp32"}, "zero_optimization": {"stage": 3,
    "offload_optimizer": {"device": "cpu", "ratio": 0.3}, "offload_param": {"device": "nvme", "nvme_path": "/fast"}}})");
  EXPECT_EQ(job.zero.optimizer_tier, Tier::kHost);
  EXPECT_EQ(job.zero.optimizer_ratio, 0.3);
  EXPECT_EQ(job.zero.parameter_tier, Tier::kDisk);
  EXPECT_EQ(job.resources.offload_dir, "/fast");
  EXPECT_EQ(job.zero.gradient_dtype, DType::kFloat32);

  const Job old = with(R"({"zero_optimization": {"stage": 2, "cpu_offload": true, "cpu_offload_param": true}})");
  EXPECT_EQ(old.zero.optimizer_tier, Tier::kHost);
  EXPECT_EQ(old.zero.parameter_tier, Tier::kDevice);
  EXPECT_THAT(old.notes, ElementsAre(HasSubstr("offload_param (at this stage)")));
  EXPECT_EQ(with(R"({"zero_optimization": true})").zero.stage, 1);
  EXPECT_EQ(load("", {"--deepspeed", R"({"zero_optimization": {"stage": "auto"}})"}).zero.stage, 2);
  EXPECT_EQ(load("deepspeed:\n  zero_optimization: {stage: 3}").zero.stage, 3);
}

TEST_F(DeepSpeedTest, PresetsStandInOnlyForFilesThatAreAbsent) {
  const Job example = load("deepspeed: examples/deepspeed/ds_z3_offload_config.json");
  EXPECT_EQ(example.zero.stage, 3);
  EXPECT_EQ(example.zero.parameter_tier, Tier::kHost);
  EXPECT_THAT(example.notes, ElementsAre(HasSubstr("stage 3, with offload")));
  const Job two = load("deepspeed: /home/x/LLaMA-Factory/examples/deepspeed/ds_z2_offload_config.json");
  EXPECT_EQ(two.zero.optimizer_tier, Tier::kHost);
  EXPECT_EQ(two.zero.parameter_tier, Tier::kDevice);
  EXPECT_THAT(refused("deepspeed: mine/ds_z3_config.json"), HasSubstr("there is no file"));

  dir_.write("zero1/checkpoint-1/x", "");
  EXPECT_EQ(load("deepspeed: zero1").zero.stage, 1);
  dir_.write("examples/deepspeed/ds_z3_config.json", R"({"zero_optimization": {"stage": 1}})");
  EXPECT_EQ(load("deepspeed: examples/deepspeed/ds_z3_config.json").zero.stage, 1);
}

TEST_F(DeepSpeedTest, TensorParallelismKeepsTheRowsOfAStep) {
  const std::string json = R"({"tensor_parallel": {"autotp_size": 4}})";
  const Job job = with(json, "nproc: 8\nper_device_train_batch_size: 2\ngradient_accumulation_steps: 6");
  EXPECT_EQ(job.batch.rows_per_rank * job.batch.accumulation * 8, 2 * 6 * (8 / 4));
  const Job total = with(R"({"train_batch_size": 32, "tensor_parallel": {"autotp_size": 2}})", "nproc: 4");
  EXPECT_EQ(total.batch.rows_per_rank * total.batch.accumulation * 4, 32);

  const std::string one_row = "nproc: 4\nper_device_train_batch_size: 1";
  EXPECT_THAT(refused_with(json, one_row), HasSubstr("autotp_size: 4 ranks cannot divide"));
  EXPECT_THAT(with(json, one_row, Purpose::kPlan).warnings, ElementsAre(HasSubstr("cannot divide")));
  EXPECT_THAT(with(json, "nproc: 1").warnings, ElementsAre(HasSubstr("1 rank cannot form groups of 4")));
}

TEST_F(DeepSpeedTest, StrayKeysThatDeepSpeedIgnoresDoNotStopAJob) {
  const Job job = with(R"({"description": "mine", "overlap_comm": true})");
  EXPECT_THAT(job.warnings, ElementsAre(HasSubstr("ds.json:1: description: DeepSpeed has no such key")));
  EXPECT_THAT(job.notes, ElementsAre(HasSubstr("overlap_comm")));
  EXPECT_THAT(refused_with(R"({"zero_optimization": {"description": 1}})"), HasSubstr("no such key"));
  EXPECT_THAT(with(R"({"comment": "a", "zero_optimization": {"comment": "b"}})").warnings, IsEmpty());
  EXPECT_THAT(with(R"({"commit": "a", "fp32": {"enabled": true}, "timer": 1})").warnings, testing::SizeIs(3));
}

// The keys that DeepSpeed 0.20 added, and those whose default is not simply off.
TEST_F(DeepSpeedTest, KeysAtTheirDefaultsChangeNothing) {
  const Job job = with(R"({
    "gradient_allreduce_op": "mean", "managed_gradient_accumulation": true, "disable_python_gc": false,
    "deterministic_mode": false, "log_level": "info", "vocabulary_size": null, "datastates_ckpt": false,
    "optimizer": {"type": null, "legacy_fusion": false}, "scheduler": {"type": null, "params": null},
    "pipeline": {"stages": "auto", "partition": "best", "pipe_partitioned": true},
    "expert_parallel": {"enabled": false, "autoep_size": 1}, "quantization": {"matmul": {"enabled": false}},
    "data_efficiency": {"enabled": false, "data_sampling": {"enabled": true}},
    "data_types": {"param_dtype": null, "buffer_dtype": null, "keep_in_fp32_modules": "auto"},
    "tensor_parallel": {"autotp_size": 0, "vocab_parallel_ce_backend": "torch", "keep_module_on_host": false},
    "zero_optimization": {"stage": 3, "compute_grad_norm": true, "parameter_alignment": false, "reflow": null,
      "retain_gpu_grad_partition_until_step": false, "stage3_allgather_sequential": false,
      "save_muon_momentum_buffer_in_memory": false, "zero_hpz_partition_size": 1, "mics_shard_size": -1}})");
  EXPECT_THAT(job.warnings, IsEmpty());
  EXPECT_FALSE(job.optimizer.decay_everything);
  EXPECT_EQ(job.schedule.type, "linear");
  EXPECT_EQ(job.zero.shard_ranks, 0);
}

TEST_F(DeepSpeedTest, ShardGroupsAndTheGradientsTypeComeFromTheFileOrTheJob) {
  EXPECT_EQ(with(R"({"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 8}})").zero.shard_ranks, 8);
  EXPECT_EQ(with(R"({"zero_optimization": {"stage": 3, "mics_shard_size": 4}})").zero.shard_ranks, 4);
  EXPECT_EQ(with(R"({"zero_optimization": {"stage": 2, "zero_hpz_partition_size": 8}})").zero.shard_ranks, 0);
  const Job job = load("deepspeed: zero3\nzero_hpz_partition_size: 2\ngrad_accum_dtype: fp32");
  EXPECT_EQ(job.zero.shard_ranks, 2);
  EXPECT_EQ(job.zero.gradient_dtype, DType::kFloat32);
  EXPECT_EQ(with(R"({"data_types": {"grad_accum_dtype": "bfloat16"}})", "bf16: true").zero.gradient_dtype,
            DType::kBFloat16);
}

TEST_F(DeepSpeedTest, EachMistakeGivesOneMessage) {
  const std::pair<const char*, const char*> mistakes[] = {
      {"{\n\"a\": 1\n\"b\": 2}", "ds.json:3:"},
      {"", "not valid JSON"},
      {"{} /* open", "not valid JSON"},
      {"[]", "a JSON object"},
      {R"({"gradient_clipping": 1e999})", "too large"},
      {R"({"gradient_clipping": 1, "gradient_clipping": 1})", "already set"},
      {R"({"gradient_cliping": 1})", "Did you mean \"gradient_clipping\""},
      {R"({"offload_optimizer": {"device": "cpu"}})", "belongs in zero_optimization"},
      {R"({"gradient_allreduce_op": "sum"})", "gradient_allreduce_op: \"sum\" is not supported"},
      {R"({"pipeline": {"stages": 2}})", "pipeline: this is not supported"},
      {R"({"quantization": {"matmul": {"enabled": true}}})", "quantization: this is not supported"},
      {R"({"train_batch_size": 0})", "a whole number"},
      {R"({"bf16": true})", "a block in braces"},
      {R"({"fp16": {"enabled": true, "loss_scale_window": 0}})", "loss_scale_window: expected a whole number"},
      {R"({"zero_optimization": {"stage": 4}})", "from 0 to 3"},
      {R"({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}})", "needs a folder"},
      {R"({"zero_optimization": {"stage": 3, "offload_param": {"device": "gpu"}}})", "none, cpu or nvme"},
      {R"({"optimizer": {"type": "Lamb", "params": {"max_coeff": 1}}})", "\"Lamb\" is not supported"},
      {R"({"optimizer": {"type": "Adam", "params": {"adam_w_mode": false, "weight_decay": 0.1}}})", "adam_w_mode"},
      {R"({"optimizer": {"type": "Adam", "params": {"betas": [0.9]}}})", "two numbers"},
      {R"({"scheduler": {"type": "OneCycle"}})", "\"OneCycle\" is not supported"},
      {R"({"scheduler": {"type": "WarmupCosineLR", "params": {"warmup_max_lr": 1}}})", "no such parameter"},
      {R"({"data_types": {"grad_accum_dtype": "bf16"}})", "need a bf16 job"},
      {R"({"compression_training": {"a": {"b": {"enabled": true}}}})", "compression_training: this is not supported"},
  };
  for (const auto& [json, message] : mistakes) {
    EXPECT_THAT(refused_with(json), AllOf(HasSubstr(message), HasSubstr("ds.json"), Not(HasSubstr("\n")))) << json;
  }
  EXPECT_THAT(refused("deepspeed: absent.json"), HasSubstr("job.yaml:6: deepspeed: there is no file"));
  EXPECT_EQ(refused_with(R"({"amp": {"enabled": false, "opt_level": "O1"}, "tensor_parallel": {"autotp_size": 1},
                             "zero_optimization": {"zero_quantized_weights": false}})"),
            "");
}

TEST_F(DeepSpeedTest, DamagedFilesLoadOrAreRefusedWithTheirName) {
  const std::string json = R"({"train_batch_size": 8, "optimizer": {"type": "Adam", "params": {"betas": [0.9, 0.99]}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 3}}, "zero_optimization": {"stage": 3}})";
  const std::string yaml = "lr_scheduler_kwargs: {}\ntemplate: 'a'\nreport_to:\n  - none\nseed: &a 1\ndata_seed: *a\n";
  EXPECT_TRUE(rc::check([&] {
    const bool damage_json = *rc::gen::arbitrary<bool>();
    std::string text = damage_json ? json : yaml;
    for (int edits = *rc::gen::inRange(1, 4); edits > 0; --edits) {
      const auto at = *rc::gen::resize(100, rc::gen::inRange<std::size_t>(0, text.size()));
      text[at] = *rc::gen::elementOf(std::string("{}[],:\"'#&*!|>-?\\/ \t\n0x"));
    }
    const std::string message = refused_with(damage_json ? text : json, damage_json ? yaml : text);
    RC_ASSERT(message.empty() || message.find(dir_.path().string()) != std::string::npos);
  }));
}

TEST_F(DeepSpeedTest, EveryCorpusFileLoadsOrIsRefusedForANamedFeature) {
  SKIP_WITHOUT_SHARED();
  const std::map<std::string, std::string> features = {{"dsexamples_lamb_sparse_attention", "sparse_attention:"},
                                                       {"llavanext_z3_zeropp", "zero_quantized_weights:"}};
  int files = 0;
  for (const auto& entry : std::filesystem::directory_iterator(shared_dir() / "corpus/deepspeed")) {
    if (entry.path().extension() != ".json") continue;
    ++files;
    const std::string message = refused("nproc: 1", {"--deepspeed", entry.path()}, Purpose::kPlan);
    const auto feature = features.find(entry.path().stem());
    if (feature == features.end()) {
      EXPECT_EQ(message, "");
    } else {
      EXPECT_THAT(message, AllOf(HasSubstr(feature->second), Not(HasSubstr("no such key"))));
    }
  }
  EXPECT_GE(files, 22);
}

}  // namespace
}  // namespace shardfit::test
