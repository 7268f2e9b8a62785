#include <rapidcheck.h>

#include "base/text.h"
#include "jobs.h"

namespace shardfit::test {
namespace {

using testing::ContainsRegex;
using testing::Pair;
using Unit = Cadence::Unit;

// `flags` has spaces between its words only.
Job sft(const std::string& flags, Dialect dialect = Dialect::kSwift, Purpose purpose = Purpose::kTrain) {
  return load_job(
      split_list("--model org/name/ --dataset a.jsonl " + flags, ' '), purpose,
      [](const ResourceSettings& resources) { return resources.nproc.value_or(1); }, dialect);
}

ExportJob exported(const std::string& flags) { return load_export_job(split_list(flags, ' ')); }

TEST(Swift, KeysThatImplyOtherSettingsAreRefusedOnlyWhereTheyDo) {
  TempDir saved;
  const std::string folder = Path(saved.write("args.json", "{}")).parent_path();
  EXPECT_THAT(sft("--load_args true").notes, testing::Contains(HasSubstr("load_args")));
  for (const char* key : {"--model ", "--adapters "}) {
    EXPECT_THAT(refusal([&] { sft(key + folder + " --load_args true"); }), HasSubstr("that args.json")) << key;
    EXPECT_NO_THROW(sft(key + folder + " --load_args false")) << key;
  }
  EXPECT_EQ(sft("--num_labels 1 --task_type embedding").data.task, Task::kEmbedding);
  EXPECT_THAT(refusal([] { sft("--num_labels 2"); }), HasSubstr("classifier"));
  EXPECT_TRUE(sft("--predict_with_generate true --val_dataset b.jsonl --generation_max_length 64").predicts);
}

TEST(Swift, AWordAfterAPathIsNotTakenForASecret) {
  EXPECT_THAT(sft("--val_dataset trade_secret held_out.jsonl").output.arguments_json, HasSubstr("held_out.jsonl"));
  EXPECT_EQ(in_quotes("held_out.jsonl"), "\"held_out.jsonl\"");
}

TEST(Swift, DefaultsAreItsOwn) {
  const Job job = sft("");
  EXPECT_EQ(job.tuning.method, Method::kLora);
  EXPECT_EQ(job.tuning.lora_alpha, 32);
  EXPECT_EQ(job.tuning.lora_dropout, 0.05);
  EXPECT_EQ(job.optimizer.learning_rate, 1e-4);
  EXPECT_EQ(sft("--train_type full").optimizer.learning_rate, 1e-5);
  EXPECT_EQ(job.optimizer.beta2, 0.95);
  EXPECT_EQ(job.optimizer.weight_decay, 0.1);
  EXPECT_EQ(job.schedule.type, "cosine");
  EXPECT_EQ(job.batch.rows_per_rank, 1);
  EXPECT_EQ(job.data.rules, DataRules::kSwift);
  EXPECT_EQ(job.data.cutoff_len, 0);
  EXPECT_EQ(job.data.overlong, Overlong::kDrop);
  EXPECT_EQ(job.output.dir, "output/name");
  EXPECT_EQ(job.output.log.steps, 5);
  EXPECT_TRUE(job.output.log_first_step && job.output.add_version && job.output.result_in_checkpoint);
  EXPECT_TRUE(job.batch.drop_uneven && job.data.shuffle_on_load && job.compute_from_model);
  EXPECT_TRUE(job.resources.recompute && job.resources.one_rank_by_default);
  EXPECT_EQ(sft("--seed 7").batch.shuffle_seed, 42);
  EXPECT_THAT(job.notes, IsEmpty());
  EXPECT_THAT(job.warnings, IsEmpty());
}

TEST(Swift, AccumulationIsTheLeastThatGivesSixteenRows) {
  EXPECT_TRUE(rc::check([] {
    const int64_t rows = *rc::gen::inRange(1, 20);
    const int64_t ranks = *rc::gen::inRange(1, 10);
    const int64_t found =
        sft("--batch_size " + std::to_string(rows) + " --nproc " + std::to_string(ranks)).batch.accumulation;
    RC_ASSERT(rows * ranks * found >= 16 && rows * ranks * (found - 1) < 16);
  }));
  EXPECT_EQ(sft(R"(--deepspeed {"gradient_accumulation_steps":3})").batch.accumulation, 3);
}

TEST(Swift, EvaluationFollowsSavingAndNeedsRows) {
  const Job job = sft("--split_dataset_ratio 0.1 --save_steps 70");
  EXPECT_EQ(job.output.evaluate.steps, 70);
  EXPECT_TRUE(job.output.evaluate_at_end);
  EXPECT_EQ(job.data.val_size, 0.1);
  EXPECT_EQ(sft("--split_dataset_ratio 0.1 --save_strategy epoch").output.evaluate.unit, Unit::kEpoch);
  EXPECT_EQ(sft("--split_dataset_ratio 0.1 --val_dataset b").data.val_size, 0);

  const Job unsaved = sft("--split_dataset_ratio 0.1 --save_strategy no");
  EXPECT_EQ(unsaved.data.val_size, 0);
  EXPECT_THAT(unsaved.notes, ElementsAre(HasSubstr("no effect: split_dataset_ratio")));
  const Job rowless = sft("--eval_strategy steps");
  EXPECT_EQ(rowless.output.evaluate.unit, Unit::kNever);
  EXPECT_FALSE(rowless.output.evaluate_at_end);
}

TEST(Swift, PrecisionComesFromTheFlagsThenTheTypeThenTheModel) {
  EXPECT_EQ(sft("--torch_dtype bfloat16").compute, DType::kBFloat16);
  EXPECT_EQ(sft("--torch_dtype float32 --bf16 true").compute, DType::kBFloat16);
  EXPECT_EQ(sft("--dtype fp16", Dialect::kSwift, Purpose::kPlan).compute, DType::kFloat16);
  EXPECT_THAT(sft("--torch_dtype float32").notes, ElementsAre(HasSubstr("computes in fp32")));
  EXPECT_THAT(sft("--torch_dtype float32 --fp16 false --bf16 false").notes, IsEmpty());
  for (const char* flags : {"--torch_dtype float32", "--bf16 false", "--bf16"}) {
    EXPECT_FALSE(sft(flags).compute_from_model) << flags;
  }
  EXPECT_TRUE(sft("--fp16 false --dtype AUTO").compute_from_model);
}

TEST(Swift, ListsAreWordsAndMapsAreJson) {
  const Job job = sft(R"(b,c.jsonl#5 --target_modules q_proj v_proj --label_names a b --columns {"q":"query"} )"
                      "--interleave_prob 0.5 0.5 --stopping_strategy all_exhausted --new_special_tokens , <a> seed=3 "
                      "--lr_scheduler_kwargs {'num_cycles':2} --deepspeed zero2_offload");
  EXPECT_THAT(job.data.datasets, ElementsAre("a.jsonl", "b,c.jsonl#5"));
  EXPECT_THAT(job.tuning.lora_targets, ElementsAre("q_proj", "v_proj"));
  EXPECT_THAT(job.data.renamed_columns, ElementsAre(Pair("q", "query")));
  EXPECT_THAT(job.data.added_special_tokens, ElementsAre(",", "<a>"));
  EXPECT_EQ(job.data.mixing, Mixing::kInterleaveOver);
  EXPECT_EQ(job.seed, 3);
  EXPECT_EQ(job.schedule.numbers.at("num_cycles"), 2);
  EXPECT_EQ(job.zero.optimizer_tier, Tier::kHost);
  EXPECT_THAT(job.output.arguments_json,
              AllOf(HasSubstr(R"("tuner_type": "lora")"), HasSubstr(R"("gradient_accumulation_steps": 16,)"),
                    HasSubstr(R"("learning_rate": 0.0001,)"), ContainsRegex(R"("target_modules": \[\s+"q_proj")")));
}

TEST(Swift, VersionTwoSpellingsGiveTheSameJob) {
  const auto resolved = [](const std::string& flags) { return sft(flags).output.arguments_json; };
  EXPECT_EQ(
      resolved("--sft_type lora --lora_dropout_p 0.1 --lora_target_modules q_proj --lora_lr_ratio 4 --dtype bf16 "
               "--template_type qwen --dataset_test_ratio 0.01 --truncation_strategy truncation_left"),
      resolved("--tuner_type lora --lora_dropout 0.1 --target_modules q_proj --lorap_lr_ratio 4 --torch_dtype bfloat16 "
               "--template qwen --split_dataset_ratio 0.01 --truncation_strategy left"));
  EXPECT_EQ(sft("--deepspeed default-zero3").zero.stage, 3);
  EXPECT_EQ(sft("--sft_type full --freeze_parameters 0.25").tuning.frozen_ratio, 0.25);
  EXPECT_THAT(sft("--sft_type full --freeze_parameters a b").tuning.frozen_prefixes, ElementsAre("a", "b"));
}

TEST(Swift, LossScaleAndPretrainingChooseTheLabels) {
  const DataSettings last = sft("--loss_scale last_round+ignore_empty_think").data;
  EXPECT_TRUE(last.mask_history);
  EXPECT_FALSE(last.learn_empty_thoughts || last.train_on_prompt);
  const DataSettings text = sft("--truncation_strategy split --packing true", Dialect::kSwiftPretrain).data;
  EXPECT_EQ(text.task, Task::kPretrain);
  EXPECT_EQ(text.overlong, Overlong::kSplit);
  EXPECT_TRUE(text.train_on_prompt && text.packing);
  EXPECT_FALSE(text.use_chat_template || text.packing_written);
  EXPECT_EQ(sft("--truncation_strategy right").data.overlong, Overlong::kKeepStart);
  EXPECT_EQ(sft("--model_type qwen2_5").data.template_name, "qwen2_5");
  EXPECT_EQ(sft("--model_type qwen2_5 --template chatml").data.template_name, "chatml");
}

TEST(Swift, TextsMayComeFromFiles) {
  const TempDir dir;
  const Job job = sft("--system " + dir.write("s.txt", "\xEF\xBB\xBF```a\\n\r\nb").string() + " --new_special_tokens " +
                      dir.write("t.txt", "<a>\r\n<b> <c>\r\n").string());
  EXPECT_EQ(job.data.default_system, "```a\\n\nb");
  EXPECT_THAT(job.data.added_special_tokens, ElementsAre("<a>", "<b>", "<c>"));
  EXPECT_EQ(sft("--system a\\nb").data.default_system, "a\nb");
}

TEST(Swift, AFlagBeatsTheEnvironmentWhichBeatsTheFilesVariables) {
  const Variable temperature("INFONCE_TEMPERATURE", "0.02");
  const Variable negatives("INFONCE_HARD_NEGATIVES");
  const Variable anchors("INFONCE_INCLUDE_QQ", "True");
  const TempDir dir;
  const Path file =
      dir.write("job.yaml",
                "ENV:\n  INFONCE_TEMPERATURE: 0.5\n  INFONCE_HARD_NEGATIVES: 3\nmodel: m\ndataset: [a, b]\n"
                "task_type: embedding\nmrl_dims: {32: 1, 64: 0.5}\nmodel_kwargs: {infonce_include_dd: true}\n");
  const Job job = load_job({file, "--infonce_include_qq", "false", "--infonce_whole_step"}, Purpose::kTrain,
                           eight_ranks, Dialect::kSwift);
  EXPECT_EQ(job.data.task, Task::kEmbedding);
  EXPECT_EQ(job.embedding.temperature, 0.02);
  EXPECT_EQ(job.embedding.hard_negatives, 3);
  EXPECT_FALSE(job.embedding.include_qq);
  EXPECT_TRUE(job.embedding.whole_step && job.embedding.include_dd);
  EXPECT_THAT(job.embedding.mrl_dims, ElementsAre(Pair(32, 1), Pair(64, 0.5)));
  EXPECT_EQ(job.origins.at("infonce_temperature"), "the environment");
  EXPECT_THAT(job.warnings, ElementsAre(HasSubstr("job.yaml:2: INFONCE_TEMPERATURE: this is not used")));

  const Variable broken("INFONCE_USE_BATCH", "perhaps");
  EXPECT_THAT(refusal([] { sft("--task_type embedding"); }), HasSubstr("INFONCE_USE_BATCH: expected true or false"));
  EXPECT_EQ(sft("--task_type embedding --loss_type contrastive").embedding.loss, EmbeddingLoss::kContrastive);
}

TEST(Swift, MaxModelLenIsTheDefaultLength) {
  EXPECT_EQ(sft("--max_model_len 4096").data.cutoff_len, 4096);
  const Job job = sft("--max_model_len 4096 --max_length 100 --rope_scaling yarn");
  EXPECT_EQ(job.data.cutoff_len, 100);
  EXPECT_EQ(job.model.rope_scaling.positions, 4096);
  EXPECT_NO_THROW(sft("--loss_scale ignore_think_prefix --is_binary_loss_scale true"));  // Its weights are 0 and 1.
}

TEST(Swift, EachMistakeGivesOneMessage) {
  const std::pair<const char*, const char*> mistakes[] = {
      {"--traget_modules a b", "Did you mean \"target_modules\""},
      {"--cutoff_len 5", "a key of LLaMA-Factory"},
      {"--max_length 5 6", "\"6\" belongs to no key"},
      {"--tuner_type adalora", "Use lora or full"},
      {"--quant_bits 4", "quant_bits: this needs quant_method"},
      {"--loss_type infonce contrastive", "a list is not supported yet"},
      {"--max_seq_length 5", "Did you mean \"max_length\""},
      {"--rope_scaling yarn", "Give max_model_len"},
      {"--loss_scale hermes --is_binary_loss_scale true", "switch off the weights"},
      {"--template qwen3_8 --enable_thinking true", "reasoning effort"},
      {"--early_stop_interval 2", "early_stop_interval"},
      {"--torch_dtype bfloat16 --fp16 true", "Make them agree"},
      {R"(--torch_dtype bfloat16 --deepspeed {"bf16":{"enabled":false}})", "bf16.enabled is false"},
      {"--deepspeed zero4", "name a preset"},
      {"--loss_scale default+mine", "\"default+mine\" is not known"},
      {"--target_modules all-linear lm_head", "all-linear alone"},
      {"--tuner_type full --adapters a", "an adapter needs lora"},
      {"--truncation_strategy split", "plain text"},
      {"--system absent.txt", "absent.txt"},
      {"--columns q=query", "a map from old names"},
      {"--loss_type infonce", "--task_type embedding"},
      {"--task_type reranker", "not supported"},
      {"--task_type embedding --packing", "not packed"},
      {R"(--task_type embedding --mrl_dims {"0":1})", "lengths to weights"},
      {"--task_type embedding --infonce_temperature 0", "above 0"},
      {"--task_type embedding --infonce_use_batch false --infonce_whole_step", "Remove one"},
  };
  for (const auto& mistake : mistakes) {
    EXPECT_THAT(refusal([&] { sft(mistake.first); }), AllOf(HasSubstr(mistake.second), Not(HasSubstr("\n"))))
        << mistake.first;
  }
  EXPECT_THAT(sft("--mine a b --ignore_args_error true").warnings, ElementsAre(HasSubstr("mine")));
}

TEST(Export, TakesSwiftsFlags) {
  const ExportJob job = exported("--adapters runs/checkpoint-9/ --merge_lora true --use_hf");
  EXPECT_EQ(job.dir, "runs/checkpoint-9-merged");
  EXPECT_EQ(job.model.name_or_path, "");
  EXPECT_EQ(job.data.rules, DataRules::kSwift);
  EXPECT_FALSE(job.overwrite || job.dtype);
  const ExportJob named =
      exported("--ckpt_dir a --model m --output_dir b --exist_ok --torch_dtype float16 --max_shard_size 2GiB");
  EXPECT_EQ(named.dir, "b");
  EXPECT_EQ(named.shard_size, gib(2));
  EXPECT_EQ(named.dtype, DType::kFloat16);
  EXPECT_TRUE(named.overwrite);
  EXPECT_EQ(exported("--adapters .").dir, std::filesystem::current_path() += "-merged");
  EXPECT_THAT(refusal([] { exported("--adapters a --quant_bits 4"); }), HasSubstr("quant_bits"));
  EXPECT_THAT(refusal([] { exported(""); }), HasSubstr("Give the folder of an adapter"));
}

TEST(Export, TakesLlamaFactorysFileAndNeverWritesOverTheRun) {
  const TempDir dir;
  const std::string file =
      dir.write("merge.yaml",
                "model_name_or_path: m\nadapter_name_or_path: a,b\ntemplate: llama3\nfinetuning_type: lora\n"
                "output_dir: a\noverwrite_output_dir: true\nexport_size: 2\nexport_device: cpu\n"
                "export_legacy_format: false\nnew_special_tokens: <x>,<y>\n");
  const ExportJob job = exported(file + " export_dir=out");
  EXPECT_THAT(job.adapters, ElementsAre("a", "b"));
  EXPECT_EQ(job.dir, "out");
  EXPECT_EQ(job.shard_size, Bytes{2'000'000'000});
  EXPECT_EQ(job.data.template_name, "llama3");
  EXPECT_THAT(job.data.added_special_tokens, ElementsAre("<x>", "<y>"));
  EXPECT_FALSE(job.overwrite);
  EXPECT_EQ(exported(file).dir, "a-merged");
  EXPECT_THAT(describe_export_keys(), HasSubstr("export_dir"));
}

}  // namespace
}  // namespace shardfit::test
