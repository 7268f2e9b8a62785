// Resuming, the best model, prediction and the loss scale, in both dialects.
#include "base/text.h"
#include "jobs.h"

namespace shardfit::test {
namespace {

using From = ResumeSettings::From;

const std::string kEvaluated = "val_size: 0.1\neval_strategy: steps\neval_steps: 5\n";

Job swift_job(const std::string& flags) {
  return load_job(split_list("--model org/name --dataset a.jsonl " + flags, ' '), Purpose::kTrain, eight_ranks,
                  Dialect::kSwift);
}

TEST_F(JobTest, LlamaFactoryResumesUnlessItMayOverwrite) {
  EXPECT_EQ(load("").resume.from, From::kLatestIfAny);
  EXPECT_EQ(load("overwrite_output_dir: true").resume.from, From::kNowhere);
  EXPECT_EQ(load("resume_from_checkpoint: false").resume.from, From::kNowhere);
  EXPECT_EQ(load("overwrite_output_dir: true", {"--resume_from_checkpoint"}).resume.from, From::kLatest);
  const ResumeSettings named = load("resume_from_checkpoint: out/checkpoint-5\nignore_data_skip: true").resume;
  EXPECT_EQ(named.from, From::kFolder);
  EXPECT_EQ(named.folder, "out/checkpoint-5");
  EXPECT_TRUE(named.ignore_data_skip);
  EXPECT_EQ(load("", {"--resume_from_checkpoint", "lr=1e-4/checkpoint-5"}).resume.folder, "lr=1e-4/checkpoint-5");
  EXPECT_EQ(load("", {"--resume_from_checkpoint", "seed=1"}).seed, 1);
}

TEST(Swift, ResumesOnlyWhenTold) {
  EXPECT_EQ(swift_job("--add_version false").resume.from, From::kNowhere);
  EXPECT_EQ(swift_job("--add_version false --resume_from_checkpoint true").resume.from, From::kLatest);
  EXPECT_THAT(refusal([] { swift_job("--resume_from_checkpoint true"); }), HasSubstr("--add_version false"));
  EXPECT_TRUE(swift_job("--resume_from_checkpoint c --resume_only_model true").resume.only_model);
  EXPECT_THAT(swift_job("--resume_only_model true").notes, ElementsAre(HasSubstr("no effect: resume_only_model")));
}

TEST_F(JobTest, TheBestModelFollowsAMetricThatIsMeasured) {
  EXPECT_EQ(load(kEvaluated).output.best_metric, "");
  const OutputSettings best = load(kEvaluated + "load_best_model_at_end: true\nearly_stopping_steps: 3").output;
  EXPECT_TRUE(best.load_best_at_end);
  EXPECT_EQ(best.best_metric, "loss");
  EXPECT_FALSE(best.greater_is_better);
  EXPECT_EQ(best.early_stopping_patience, 3);
  EXPECT_EQ(load(kEvaluated + "metric_for_best_model: eval_loss").output.best_metric, "loss");

  EXPECT_THAT(refused(kEvaluated + "early_stopping_steps: 1\nmetric_for_best_model: bleu"),
              HasSubstr("Use loss or token_acc."));
  EXPECT_THAT(load(kEvaluated + "metric_for_best_model: bleu").warnings, ElementsAre(HasSubstr("No best checkpoint")));
}

TEST(Swift, TracksTheBestCheckpointAndCountsPatienceInCheckpoints) {
  EXPECT_EQ(swift_job("").output.best_metric, "");
  EXPECT_EQ(swift_job("--val_dataset v").output.best_metric, "loss");
  EXPECT_EQ(swift_job("--val_dataset v --early_stop_interval 2").output.early_stopping_patience, 2);
  EXPECT_EQ(swift_job("--val_dataset v --early_stop_interval 2 --eval_steps 100").output.early_stopping_patience, 10);
  EXPECT_TRUE(swift_job("--val_dataset v --task_type embedding --metric_for_best_model mrr").output.greater_is_better);
}

TEST_F(JobTest, AJobMayOnlyPredict) {
  const Job job = load("predict_with_generate: true\ndo_predict: true\ntop_k: 0", {"do_train=false"});
  EXPECT_FALSE(job.trains);
  EXPECT_TRUE(job.predicts);
  EXPECT_EQ(job.resume.from, From::kNowhere);
  EXPECT_THAT(job.data.datasets, IsEmpty());
  EXPECT_THAT(job.data.evaluation_datasets, ElementsAre("a"));
  EXPECT_EQ(job.generation.temperature, 0.95);
  EXPECT_EQ(job.generation.top_k, 0);

  EXPECT_TRUE(load("do_predict: true\neval_dataset: b").trains);
  EXPECT_THAT(refused("do_predict: true"), HasSubstr("no rows to answer"));
  EXPECT_THAT(refused("do_predict: true\nval_size: 1\nstage: pt"), HasSubstr("conversations"));
  EXPECT_THAT(load("temperature: 0.5").notes, ElementsAre("These keys have no effect: temperature."));

  const GenerationSettings swift = swift_job("--predict_with_generate true --val_dataset v").generation;
  EXPECT_EQ(swift.temperature, 0);
  EXPECT_EQ(swift.max_new_tokens, 64);
  EXPECT_EQ(swift.top_p, std::nullopt);
}

TEST_F(JobTest, ReportsAndRestartsAreRead) {
  const Job job = load("report_to: [tensorboard, wandb, neptune]\nlogging_dir: logs\nrun_name: one\nplot_loss: true",
                       {"--trace", "t.json", "--max-restarts", "3", "--silence-timeout", "7"});
  EXPECT_TRUE(job.output.tensorboard && job.output.plot_loss);
  EXPECT_EQ(job.output.logging_dir, "logs");
  EXPECT_EQ(job.output.run_name, "one");
  EXPECT_EQ(job.output.trace_file, "t.json");
  EXPECT_EQ(job.resources.max_restarts, 3);
  EXPECT_EQ(job.resources.silence_seconds, 7);
  EXPECT_THAT(job.warnings, ElementsAre(HasSubstr("nothing is written to neptune.")));
  EXPECT_THAT(job.output.trackers, ElementsAre(testing::Field(&TrackerSettings::name, "wandb")));
  EXPECT_FALSE(load("").output.tensorboard);
  EXPECT_TRUE(swift_job("").output.tensorboard);
}

TEST_F(JobTest, TheLossScaleIsDeepSpeedsOrElseTheTrainers) {
  const std::string block = R"(deepspeed={"fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 12,
      "loss_scale_window": 50, "hysteresis": 3, "consecutive_hysteresis": true, "min_loss_scale": 1e-10}})";
  const LossScaleSettings scale = load("fp16: true", {block}).loss_scale;
  EXPECT_EQ(std::tuple(scale.fixed, scale.initial_power, scale.window, scale.hysteresis, scale.minimum),
            std::tuple(0, 12, 50, 3, 1e-10));
  EXPECT_TRUE(scale.consecutive_hysteresis);
  EXPECT_THAT(load("bf16: true", {block}).notes, ElementsAre(HasSubstr("no effect: loss_scale, initial_scale_power")));
  EXPECT_EQ(swift_job(R"(--torch_dtype float16 --deepspeed {"fp16":{"loss_scale":128}})").loss_scale.fixed, 128);

  const auto pace = [](const Job& job) { return std::pair(job.loss_scale.window, job.loss_scale.hysteresis); };
  EXPECT_EQ(pace(load("fp16: true\ndeepspeed: zero2")), std::pair(1000L, 2L));
  EXPECT_EQ(pace(load("fp16: true")), std::pair(2000L, 1L));
}

}  // namespace
}  // namespace shardfit::test
