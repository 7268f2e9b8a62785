#include <fstream>

#include "arch/estimate.h"
#include "arch/family.h"
#include "base/text.h"
#include "tiny_config.h"

namespace shardfit {
namespace {

using test::refusal;
using test::tiny_spec;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using Cases = std::vector<std::pair<std::string, std::string>>;

ModelSpec corpus_spec(const std::string& name) {
  return read_model_spec(test::shared_dir() / "corpus/models" / name / "config.json");
}

TEST(ModelSpec, CountsEqualThoseOfTheCorpus) {
  SKIP_WITHOUT_SHARED();
  std::ifstream table(test::shared_dir() / "corpus/models/SOURCES.tsv");
  std::string line;
  std::getline(table, line);
  int models = 0;
  while (std::getline(table, line)) {
    const std::vector<std::string> cells = split_list(line, '\t');
    SCOPED_TRACE(cells[0]);
    if (refusal([&] { corpus_spec(cells[0]); }).find("model_type") != std::string::npos) continue;  // Another family.
    const ModelSpec spec = corpus_spec(cells[0]);
    if (!spec.decoder_module.empty()) continue;  // The table counts its vision tower too.
    ++models;
    int64_t listed = 0;
    for (const TensorSpec& tensor : spec.all_tensors()) listed += tensor.elements();
    EXPECT_EQ(spec.parameters(), std::stoll(cells[1]));
    EXPECT_EQ(listed, spec.parameters());
    EXPECT_THAT(explain_estimate(estimate_inputs(spec, 3, 1, 1)),
                HasSubstr(with_commas(std::stoll(cells[2])) + " parameters of the"));
    EXPECT_EQ(std::ssize(spec.rotary.frequencies),
              branches_of<AttentionSpec>(spec)[0]->head_dim / (spec.model_type == "chatglm" ? 4 : 2));
    EXPECT_EQ(spec.cannot_train, "");
  }
  EXPECT_GE(models, 9);
}

TEST(ModelSpec, TensorsOfOneRoleAreAdjacentAndInOrder) {
  std::vector<std::string> found;
  for (const TensorSpec& tensor :
       tiny_spec(R"("attention_bias": true, "mlp_bias": true, "head_dim": 6)").tensors_of_layer(0)) {
    const std::string name = tensor.name.substr(std::string("model.layers.0.").size());
    found.push_back(name.substr(name.starts_with("self_attn.") ? 10 : 0));
    for (const int64_t extent : tensor.shape) found.back() += " " + std::to_string(extent);
  }
  EXPECT_EQ(join(found),
            "q_proj.weight 24 48, k_proj.weight 12 48, v_proj.weight 12 48, o_proj.weight 48 24, "
            "mlp.gate_proj.weight 20 48, mlp.up_proj.weight 20 48, mlp.down_proj.weight 48 20, "
            "input_layernorm.weight 48, post_attention_layernorm.weight 48, q_proj.bias 24, k_proj.bias 12, "
            "v_proj.bias 12, o_proj.bias 48, mlp.gate_proj.bias 20, mlp.up_proj.bias 20, mlp.down_proj.bias 48");
}

TEST(ModelSpec, PaddingIdIsTheRowThatPyTorchWouldSkip) {
  EXPECT_EQ(tiny_spec(R"("pad_token_id": null)").padding_id, std::nullopt);
  EXPECT_EQ(tiny_spec(R"("pad_token_id": -1)").padding_id, 9);
  EXPECT_EQ(tiny_spec(R"("model_type": "qwen2", "pad_token_id": 2)").padding_id, 2);
}

// The figures are those of ROPE_INIT_FUNCTIONS in transformers 4.57.6, for a head of 12.
TEST(ModelSpec, RotaryEqualsThatOfTransformersInBothForms) {
  struct Case {
    std::string scaling;
    double multiplier;
    std::vector<float> frequencies;
  };
  for (const Case& c : std::vector<Case>{
           {R"("rope_type": "default")",
            1,
            {1, 0.215443447, 0.046415884, 0.00999999978, 0.00215443433, 0.000464158948}},
           {R"("type": "linear", "factor": 3)",
            1,
            {0.333333343, 0.0718144849, 0.0154719613, 0.00333333318, 0.000718144758, 0.000154719644}},
           {R"("rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
               "original_max_position_embeddings": 1024)",
            1,
            {1, 0.215443447, 0.046415884, 0.00308676064, 0.000269304292, 5.80198684e-05}},
           {R"("rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 1024)",
            1.138629436111989,
            {1, 0.215443447, 0.0348119102, 0.00499999989, 0.000538608583, 0.000116039737}},
           {R"("rope_type": "yarn", "factor": 3, "truncate": false, "beta_fast": 16, "beta_slow": 2, "mscale": 0.7,
               "mscale_all_dim": 1.3)",
            0.9423209599636414,
            {1, 0.215443447, 0.046415884, 0.00712143909, 0.000718144758, 0.000154719659}}}) {
    for (const char* form : {R"("rope_scaling": {)", R"("rope_theta": 5, "rope_parameters": {"rope_theta": 1e4,)"}) {
      const ModelSpec spec = tiny_spec(form + c.scaling + "}");
      EXPECT_THAT(spec.rotary.frequencies, testing::Pointwise(testing::FloatEq(), c.frequencies)) << form << c.scaling;
      EXPECT_DOUBLE_EQ(spec.rotary.multiplier, c.multiplier);
      EXPECT_EQ(spec.cannot_train, "");
    }
  }
}

TEST(ModelSpec, DynamicScalingHoldsRowsToTheLengthWhereItChangesNothing) {
  const ModelSpec spec = tiny_spec(R"("rope_scaling": {"type": "dynamic", "factor": 2})");
  EXPECT_EQ(spec.rotary.frequencies, tiny_spec().rotary.frequencies);
  EXPECT_EQ(spec.position_limit, 4096);
  EXPECT_EQ(tiny_spec().position_limit, 0);
}

TEST(ModelSpec, Gemma3ReadsTheSameRotariesFromBothForms) {
  const std::string gemma = R"("model_type": "gemma3_text", "head_dim": 4, )";
  for (const char* form :
       {R"("rope_theta": 100, "rope_local_base_freq": 25, "rope_scaling": {"rope_type": "linear", "factor": 2})",
        R"("rope_parameters": {"sliding_attention": {"rope_theta": 25, "rope_type": "default"},
                              "full_attention": {"rope_theta": 100, "rope_type": "linear", "factor": 2}})"}) {
    const ModelSpec spec = tiny_spec(gemma + form);
    EXPECT_THAT(spec.rotary.frequencies, ElementsAre(0.5F, 0.05F));
    EXPECT_THAT(spec.window_rotary.value_or(Rotary{}).frequencies, ElementsAre(1, 0.2F));
  }
}

TEST(ModelSpec, RopeRatioMeansWhatTheModelsOwnCodeMakesOfIt) {
  const test::TempDir dir;
  const auto read = [&](const std::string& vocabulary) {
    return read_model_spec(dir.write("config.json", R"({"model_type": "chatglm", "hidden_size": 8, "num_layers": 1,
        "num_attention_heads": 1, "kv_channels": 8, "ffn_hidden_size": 8, "rope_ratio": 4, "padded_vocab_size": )" +
                                                        vocabulary + "}"));
  };
  EXPECT_THAT(read("65024").cannot_train, HasSubstr("modeling_chatglm.py"));
  EXPECT_THAT(read("151552").rotary.frequencies, ElementsAre(1, 0.005F));
  dir.write("modeling_chatglm.py", "base = base * self.rope_ratio");
  EXPECT_THAT(read("65024").rotary.frequencies, ElementsAre(1, 0.005F));
  dir.write("modeling_chatglm.py", "positions = arange(n) / self.rope_ratio");
  EXPECT_THAT(read("65024").rotary.frequencies, ElementsAre(0.25F, 0.0025F));
  EXPECT_EQ(read("65024").cannot_train, "");
}

TEST(ModelSpec, WindowsFollowEachFamilysRule) {
  for (const auto& [changes, windows] : std::vector<std::pair<std::string, std::vector<int64_t>>>{
           {R"("llama", "sliding_window": 8)", {}},
           {R"("mistral")", {4096, 4096, 4096}},
           {R"("mistral", "sliding_window": null)", {}},
           {R"("qwen2", "sliding_window": 8, "max_window_layers": 0)", {}},
           {R"("qwen2", "sliding_window": 8, "max_window_layers": 3, "use_sliding_window": true)", {}},
           {R"("qwen3", "sliding_window": 8, "max_window_layers": 1, "use_sliding_window": true)", {0, 8, 8}},
           {R"("phi3")", {}},
           {R"("phi3", "sliding_window": 8)", {8, 8, 8}},
           {R"("gemma2", "sliding_window": 8)", {8, 0, 8}},
           {R"("gemma3_text", "sliding_window": 8, "sliding_window_pattern": 3)", {8, 8, 0}},
           {R"("gemma2", "layer_types": ["full_attention", "sliding_attention", "full_attention"])", {0, 4096, 0}}}) {
    const ModelSpec spec = tiny_spec(R"("num_hidden_layers": 3, "model_type": )" + changes);
    std::vector<int64_t> found;
    for (const AttentionSpec* attention : branches_of<AttentionSpec>(spec)) found.push_back(attention->window);
    EXPECT_EQ(found, windows.empty() ? std::vector<int64_t>(3) : windows) << changes;
  }
}

TEST(ModelSpec, TheNewerDtypeKeyWins) {
  EXPECT_EQ(tiny_spec().stored_dtype, DType::kFloat32);
  EXPECT_EQ(tiny_spec(R"("torch_dtype": "float16")").stored_dtype, DType::kFloat16);
  EXPECT_EQ(tiny_spec(R"("torch_dtype": "float16", "dtype": "bfloat16")").stored_dtype, DType::kBFloat16);
}

TEST(ModelSpec, WhatCannotBeComputedIsPlannedButNotTrained) {
  const std::string glm = R"("model_type": "chatglm", "num_layers": 1, "ffn_hidden_size": 8, "padded_vocab_size": 9, )";
  const std::string gemma = R"("model_type": "gemma3_text", )";
  for (const auto& [changes, words] : Cases{
           {R"("hidden_act": "gelu")", "hidden_act"},
           {R"("rope_scaling": {"type": "mrope"})", "rope_scaling.type"},
           {R"("rope_parameters": {"rope_theta": 1e6}, "rope_scaling": {"type": "yarn", "factor": 2})", "hides"},
           {R"("partial_rotary_factor": 0.5)", "partial_rotary_factor"},
           {R"("quantization_config": {"bits": 4})", "quantized"},
           {glm + R"("quantization_bit": 4)", "quantized"},
           {glm + R"("pre_seq_len": 128)", "pre_seq_len"},
           {R"("model_type": "gemma3_text", "use_bidirectional_attention": true)", "use_bidirectional_attention"},
           {R"("model_type": "gpt2", "n_embd": 8, "n_layer": 1, "n_head": 2, "scale_attn_by_inverse_layer_idx": true)",
            "scale_attn_by_inverse_layer_idx"},
           {R"("model_type": "gemma2", "use_bidirectional_attention": true)", "use_bidirectional_attention"},
           {R"("is_causal": false)", "is_causal"},
           {R"("per_layer_config": {"0": {"intermediate_size": 4}})", "per_layer_config"},
           {R"("transformers_weights": "other.safetensors")", "transformers_weights"},
           {R"("configuration_files": ["config.4.0.0.json"])", "configuration_files"},
           {gemma + R"("rope_parameters": {"rope_type": "linear", "factor": 2})", "by layer type"},
           {gemma + R"("rope_scaling": {"type": "linear", "factor": 2})", "rope_scaling.type"},
           {gemma + R"("rope_scaling": {"rope_type": "yarn", "factor": 2, "truncate": false})", "truncate"},
           {gemma + R"("rope_scaling": {"rope_type": "default"}, "rope_parameters": {"full_attention": {}})", "both"},
           {R"("head_dim": 7)", "odd"}}) {
    EXPECT_THAT(tiny_spec(changes).cannot_train, AllOf(HasSubstr("config.json: "), HasSubstr(words))) << changes;
  }
}

TEST(ModelSpec, NonsenseIsRefusedByName) {
  for (const auto& c : Cases{
           {R"("model_type": "bert")", "\"bert\". Choose a model of one of these types: chatglm, "},
           {R"("model_type": "gemma3")", "text_config is missing"},
           {R"("model_type": "mistral3", "text_config": {"hidden_size": 8})",
            "text_config.num_hidden_layers is missing"},
           {R"("model_type": "deepseek_v3", "kv_lora_rank": 8, "alibi": false)", "lacks multi-head latent attention. "},
           {R"("model_type": "mllama", "text_config": {"cross_attention_layers": [3]}, "vision_config": {"a": 1})",
            "lacks its vision tower and an encoder with cross-attention"},
           {R"("model_type": null)", "model_type is missing"},
           {R"("model_type": "mistral", "layer_types": ["full_attention"])", "lists 1 layer"},
           {R"("model_type": "qwen2", "layer_types": ["full_attention", "sliding_attention"])", "switched off"},
           {R"("model_type": "qwen3", "layer_types": ["full_attention", "linear_attention"])", "linear_attention"},
           {R"("rope_parameters": {"rope_type": "longrope", "short_factor": [1]})", "a list of 6 positive numbers"},
           {R"("rope_parameters": {"full_attention": {"rope_theta": 5}})", "by layer type"},
           {R"("attention_dropout": 1)", "below 1"},
           {R"("hidden_size": null)", "hidden_size is missing"},
           {R"("hidden_size": "48")", "hidden_size is \"48\""},
           {R"("hidden_size": 2)", "heads of size 0"},
           {R"("num_attention_heads": 0)", "num_attention_heads is 0"},
           {R"("num_key_value_heads": 3)", "must divide"},
           {R"("num_hidden_layers": 18446744073709551615)", "num_hidden_layers"},
           {R"("vocab_size": 10.5)", "vocab_size"},
           {R"("pad_token_id": 10)", "pad_token_id"},
           {R"("rms_norm_eps": -1)", "rms_norm_eps"},
           {R"("tie_word_embeddings": "false")", "true or false"},
           {R"("rope_theta": 1)", "rope_theta"},
           {R"("rope_scaling": {"factor": 2})", "rope_scaling.rope_type is missing"},
           {R"("rope_scaling": {"type": "linear", "factor": 0})", "rope_scaling.factor"},
           {R"("hidden_size": 131072, "num_attention_heads": 4096, "head_dim": 4096, "num_hidden_layers": 1024)",
            "the limit is"}}) {
    EXPECT_THAT(refusal([&] { tiny_spec(c.first); }), AllOf(HasSubstr("config.json: "), HasSubstr(c.second)));
  }
}

// The tables are the output of DeepSpeed 0.20.3.
TEST(Estimate, PrintsWhatDeepSpeedPrints) {
  const ModelSpec small = read_model_spec(test::source_dir() / "tests/fixtures/plans/chatglm6b/config.json");
  EXPECT_EQ(deepspeed_estimate(estimate_inputs(small, 3, 4, 1)),
            R"(Estimated memory needed for params, optim states and gradients for a:
HW: Setup with 1 node, 4 GPUs per node.
SW: Model with 6173M total params, 534M largest layer params.
  per CPU  |  per GPU |   Options
  155.23GB |   1.99GB | offload_param=OffloadDeviceEnum.cpu, offload_optimizer=OffloadDeviceEnum.cpu, zero_init=1
  155.23GB |   1.99GB | offload_param=OffloadDeviceEnum.cpu, offload_optimizer=OffloadDeviceEnum.cpu, zero_init=0
  137.98GB |   4.87GB | offload_param=none, offload_optimizer=OffloadDeviceEnum.cpu, zero_init=1
  137.98GB |   4.87GB | offload_param=none, offload_optimizer=OffloadDeviceEnum.cpu, zero_init=0
   11.95GB |  27.86GB | offload_param=none, offload_optimizer=none, zero_init=1
  137.98GB |  27.86GB | offload_param=none, offload_optimizer=none, zero_init=0
)");
  const ModelSpec large = read_model_spec(test::source_dir() / "examples/llama70b/config.json");
  EXPECT_THAT(deepspeed_estimate(estimate_inputs(large, 3, 8, 1)),
              AllOf(HasSubstr("\n 1774.12GB |   3.91GB |"), HasSubstr("\n 1577.00GB |  20.34GB |"),
                    HasSubstr("\n   46.97GB | 151.76GB |"), HasSubstr("\n 3154.00GB | 151.76GB |")));
  EXPECT_EQ(deepspeed_estimate(estimate_inputs(large, 2, 8, 2)),
            R"(Estimated memory needed for params, optim states and gradients for a:
HW: Setup with 2 nodes, 8 GPUs per node.
SW: Model with 70553M total params.
  per CPU  |  per GPU |   Options
 6307.99GB | 131.42GB | offload_optimizer=OffloadDeviceEnum.cpu
 3154.00GB | 205.34GB | offload_optimizer=none
)");
  EXPECT_THAT(
      explain_estimate(estimate_inputs(large, 3, 8, 1)),
      AllOf(HasSubstr(" 3.91 with"), HasSubstr(" 20.34 with"), HasSubstr(" 151.76 with"), HasSubstr("activations")));
  EXPECT_THAT(explain_estimate(estimate_inputs(large, 2, 8, 2)),
              AllOf(HasSubstr(" 131.42 with"), HasSubstr(" 205.34 with")));
}

TEST(Estimate, RefusesWhatDeepSpeedHasNoTableFor) {
  EXPECT_THAT(refusal([] { deepspeed_estimate(estimate_inputs(tiny_spec(), 1, 1, 1)); }), HasSubstr("stage 1"));
  EXPECT_THAT(refusal([] { explain_estimate(estimate_inputs(tiny_spec(), 3, 0, 1)); }),
              HasSubstr("num_gpus_per_node is 0"));
}

}  // namespace
}  // namespace shardfit
