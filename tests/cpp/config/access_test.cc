// Hubs and their tokens.
#include "base/text.h"
#include "config/chat.h"
#include "jobs.h"

namespace shardfit::test {
namespace {

class AccessTest : public JobTest {
 protected:
  static Job sft(Words words) {
    words.insert(words.end(), {"--model", "m", "--dataset", "d"});
    return load_job(words, Purpose::kTrain, eight_ranks, Dialect::kSwift);
  }
};

TEST_F(AccessTest, EachHubGetsOnlyItsOwnToken) {
  const auto tokens = [](const ModelSettings& model) {
    return model.hugging_face_token.reveal() + "|" + model.modelscope_token.reveal();
  };
  EXPECT_EQ(tokens(load("hf_hub_token: a\nms_hub_token: b\nhub_token: c").model), "a|b");
  EXPECT_EQ(tokens(load("hub_token: c").model), "c|");
  EXPECT_EQ(tokens(load("use_auth_token: d").model), "d|");
  EXPECT_EQ(tokens(load("hub_token: <HUB_TOKEN>", {"--use_auth_token", "--seed", "1"}).model), "|");
  EXPECT_EQ(tokens(sft({"--hub_token", "c"}).model), "|c");
  EXPECT_EQ(tokens(sft({"--hub_token", "c", "--use_hf"}).model), "c|");
  EXPECT_EQ(tokens(sft({"--hub_token", "hf_c", "--use_hf", "false"}).model), "hf_c|");
  EXPECT_EQ(tokens(sft({"--hub_token", "ms-c", "--use_hf"}).model), "|ms-c");
  EXPECT_EQ(tokens(load_export_job({"adapters=a", "hf_hub_token=a"}).model), "a|");
  EXPECT_EQ(tokens(load_chat_job({"model=m", "ms_hub_token=b"}).job.model), "|b");
}

TEST_F(AccessTest, TheKeyOrElseAVariableChoosesTheHub) {
  EXPECT_EQ(sft({}).model.hub, Hub::kUnstated);
  EXPECT_EQ(sft({"--use_hf", "false"}).model.hub, Hub::kModelScope);
  const Variable modelscope("USE_MODELSCOPE_HUB", "1");
  EXPECT_EQ(load("").model.hub, Hub::kModelScope);
  EXPECT_EQ(sft({"--use_hf", "true"}).model.hub, Hub::kHuggingFace);
}

// Each case has a token of its own, of no known form, so that only its place can give it away.
TEST_F(AccessTest, NoSlipBringsATokenIntoAMessage) {
  int number = 1000;
  const auto check = [&](std::string slip, bool in_file) {
    const std::string token = "made-up-" + std::to_string(++number);
    slip.replace(slip.find('@'), 1, token);
    std::string said;
    said += refusal([&] {
      const Job job = in_file ? load(slip) : load("", split_list(slip, ' '));
      said = join(job.notes) + join(job.warnings) + describe_origins(job);
    });
    EXPECT_THAT(said, AllOf(Not(IsEmpty()), Not(HasSubstr(token)))) << slip;
  };
  for (const char* slip : {"hf_hub_token: @", "hf_hub_token:@", "hf_hub_token=@", "hf_hub_token @", "hf_hub_token：@",
                           "hf_hub_tokn: @", "HF_TOKEN=@", "hf_hub_token: [@]", "hf_hub_token: \"@",
                           "use_auth_token: @", "seed: 1\n  hub_token:@", "swanlab_api_key:@", "seed: 1 ms_hub_token @",
                           "deepspeed: {comet: {api_key: @}}", R"(deepspeed: '{"comet": {"api_key": "@"}}')"}) {
    check(slip, /*in_file=*/true);
  }
  for (const char* slip : {"hub_token @", "hub_token:@", "-hub_token @", "--hub-token:@", "--hub_token = @",
                           "hub_token= @", "--seed hub_token=@", "--hub_tokn @", "--use_auth_token @"}) {
    check(slip, /*in_file=*/false);
  }
}

TEST_F(AccessTest, SavedArgumentsHoldNoToken) {
  const std::string misplaced = "hf_" + std::string(34, 'y');
  const Job job =
      sft({"--hub_token", "short", "--run_name", misplaced, "--deepspeed", R"({"comet": {"api_key": "made-up-key"}})"});
  EXPECT_THAT(job.output.arguments_json + job.output.run_name + describe_origins(job),
              AllOf(HasSubstr("comet"), Not(HasSubstr("short")), Not(HasSubstr(misplaced)), Not(HasSubstr("made-up"))));
}

}  // namespace
}  // namespace shardfit::test
