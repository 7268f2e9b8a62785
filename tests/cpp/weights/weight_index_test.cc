#include "weights/weight_index.h"

#include <rapidcheck.h>

#include "arch/tiny_config.h"
#include "weights/safetensors.h"

namespace shardfit {
namespace {

using test::refusal;
using test::TempDir;
using test::tiny_spec;
using testing::AllOf;
using testing::HasSubstr;
using Tensors = std::vector<TensorSpec>;

// Each tensor is filled with its own name, over and over.
std::string content_of(const TensorSpec& tensor, DType dtype) {
  std::string bytes((size_of(dtype) * tensor.elements()).count, '\0');
  for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = tensor.name[i % tensor.name.size()];
  return bytes;
}

std::string file_of(const Tensors& tensors, DType dtype = DType::kBFloat16) {
  std::string bytes = safetensors_header(tensors, dtype);
  for (const TensorSpec& tensor : tensors) bytes += content_of(tensor, dtype);
  return bytes;
}

std::string raw_file(const std::string& json, std::size_t data) {
  const uint64_t length = json.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + json + std::string(data, '\0');
}

std::string verdict(const std::string& file, const ModelSpec& spec = tiny_spec()) {
  const TempDir dir;
  dir.write(kWeightsFile, file);
  return refusal([&] { index_weights(dir.path(), spec); });
}

TEST(Safetensors, HeaderIsAsTheFormatDescribes) {
  EXPECT_EQ(safetensors_header({{"a\"", {2, 3}}, {"b", {}}}, DType::kFloat16),
            raw_file(R"({"__metadata__":{"format":"pt"},"a\"":{"dtype":"F16","shape":[2,3],"data_offsets":[0,12]},)"
                     R"("b":{"dtype":"F16","shape":[],"data_offsets":[12,14]}})",
                     0));
  for (const char* name : {"a", "ab", "abc", "abcd"}) {
    EXPECT_EQ(safetensors_header({{name, {1}}}, DType::kFloat32).size() % 8, 0U);
  }
}

TEST(WeightIndex, EveryTensorIsFoundHoweverItIsSharded) {
  const ModelSpec spec = tiny_spec();
  EXPECT_TRUE(rc::check([&] {
    const TempDir dir;
    const int count = *rc::gen::inRange(1, 5);
    std::map<std::string, Tensors> shards;
    std::string map;
    for (const TensorSpec& tensor : spec.all_tensors()) {
      const std::string shard = std::to_string(*rc::gen::inRange(0, count));
      shards[shard].insert(*rc::gen::inRange(0, 2) == 0 ? shards[shard].begin() : shards[shard].end(), tensor);
      map += (map.empty() ? "\"" : ",\"") + tensor.name + "\":\"" + shard + "\"";
    }
    for (const auto& [name, tensors] : shards) dir.write(name, file_of(tensors, DType{*rc::gen::inRange(0, 3)}));
    dir.write(kShardIndexFile, R"({"weight_map":{)" + map + "}}");

    const WeightIndex index = index_weights(dir.path(), spec);
    RC_ASSERT(index.size() == spec.all_tensors().size());
    for (const TensorSpec& tensor : spec.all_tensors()) {
      const StoredTensor& stored = index.at(tensor.name);
      const std::string expected = content_of(tensor, stored.dtype);
      RC_ASSERT(read_file(stored.file).substr(stored.offset.count, expected.size()) == expected);
    }
  }));
}

TEST(WeightIndex, HarmlessExtrasAndOtherNamesAreAccepted) {
  const ModelSpec tied = tiny_spec(R"("tie_word_embeddings": true)");
  Tensors tensors = tiny_spec().all_tensors();  // With the head.
  tensors.push_back({"model.layers.0.self_attn.rotary_emb.inv_freq", {6}});
  EXPECT_EQ(verdict(file_of(tensors), tied), "");
  tensors.erase(tensors.begin());  // The head alone.
  EXPECT_EQ(verdict(file_of(tensors), tied), "");
  tensors = tied.all_tensors();
  for (TensorSpec& tensor : tensors) tensor.name.erase(0, std::string_view("model.").size());
  EXPECT_EQ(verdict(file_of(tensors), tied), "");
}

TEST(WeightIndex, TheSpecTakesTheNamesAndTheTypeOfTheFiles) {
  const ModelSpec original = tiny_spec();
  for (const std::string prefix : {"model.", "", "language_model.model."}) {
    Tensors tensors = original.all_tensors();
    for (TensorSpec& tensor : tensors) {
      if (tensor.name.starts_with("model.")) tensor.name = prefix + tensor.name.substr(6);
    }
    if (prefix.starts_with("language_model.")) tensors.back().name = "language_model.lm_head.weight";
    const TempDir dir;
    dir.write(kWeightsFile, file_of(tensors, DType::kFloat16));
    ModelSpec spec = original;
    fit_to_weights(dir.path(), spec);

    EXPECT_EQ(spec.stored_dtype, DType::kFloat16);
    const WeightIndex index = index_weights(dir.path(), spec);
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      EXPECT_EQ(spec.all_tensors()[i].name, tensors[i].name);
      EXPECT_EQ(spec.name_in_language_model(tensors[i].name), original.all_tensors()[i].name);
      EXPECT_EQ(index.at(tensors[i].name).elements, tensors[i].elements());
    }
    EXPECT_EQ(spec.name_in_base_model(spec.embedding.name), "embed_tokens.weight");
  }
}

TEST(WeightIndex, AModelWithoutOutputNeedsNoHeadAndIgnoresOne) {
  ModelSpec spec = tiny_spec();
  spec.head.reset();
  spec.has_output = false;
  EXPECT_EQ(verdict(file_of(tiny_spec().all_tensors()), spec), "");
  EXPECT_EQ(verdict(file_of(spec.all_tensors()), spec), "");
}

TEST(WeightIndex, AddedTokensStartAsTheMeanRow) {
  constexpr int64_t kRows = 6000;  // More than one piece.
  ModelSpec spec = tiny_spec(R"("vocab_size": 6000)");
  const Tensors stored = spec.all_tensors();
  grow_vocabulary(spec, kRows);
  EXPECT_EQ(spec.vocabulary, kRows);
  grow_vocabulary(spec, kRows + 1);
  EXPECT_EQ(spec.vocabulary, 6016);
  EXPECT_EQ(spec.all_tensors().back().shape, spec.embedding.shape);

  // The last 1,000 rows of the embedding start with -3, and all else is 1.5.
  using Bits = std::tuple<DType, uint32_t, uint32_t>;
  for (const auto& [dtype, usual, other] :
       {Bits{DType::kFloat32, 0x3FC00000, 0xC0400000}, Bits{DType::kBFloat16, 0x3FC0, 0xC040},
        Bits{DType::kFloat16, 0x3E00, 0xC200}}) {
    std::string bytes = safetensors_header(stored, dtype);
    for (const TensorSpec& tensor : stored) {
      for (int64_t i = 0; i < tensor.elements(); ++i) {
        const bool marked = tensor.name == spec.embedding.name && i % 48 == 0 && i / 48 >= kRows - 1000;
        bytes.append(reinterpret_cast<const char*>(marked ? &other : &usual), size_of(dtype).count);
      }
    }
    const TempDir dir;
    dir.write(kWeightsFile, bytes);
    const WeightIndex index = index_weights(dir.path(), spec);
    std::vector<float> mean(48, 1.5F);
    EXPECT_EQ(index.at("lm_head.weight").new_row, mean);
    mean[0] = 0.75F;
    EXPECT_EQ(index.at(spec.embedding.name).new_row, mean);
    EXPECT_EQ(index.at(spec.embedding.name).elements, kRows * 48);
    EXPECT_TRUE(index.at("model.norm.weight").new_row.empty());
  }
}

TEST(WeightIndex, WeightsOfAnotherModelAreRefused) {
  const auto weights_of = [](const char* changes) { return file_of(tiny_spec(changes).all_tensors()); };
  EXPECT_THAT(verdict(weights_of(R"("num_hidden_layers": 1)")), HasSubstr("lack tensor model.layers.1."));
  EXPECT_THAT(verdict(weights_of(R"("mlp_bias": true)")), HasSubstr("down_proj.bias\" is no part"));
  EXPECT_THAT(verdict(weights_of(R"("vocab_size": 11)")), HasSubstr("[11, 48], but config.json implies [10, 48]"));
  EXPECT_THAT(verdict(weights_of(R"("tie_word_embeddings": true)")), HasSubstr("set tie_word_embeddings"));
  std::string integers = file_of(tiny_spec().all_tensors(), DType::kFloat32);
  integers[integers.find("F32")] = 'I';
  EXPECT_THAT(verdict(integers), HasSubstr("\"I32\""));
}

TEST(WeightIndex, DamageIsReportedAndNeverCrashes) {
  const ModelSpec spec = tiny_spec();
  const std::string whole = file_of(spec.all_tensors());
  const std::size_t header = safetensors_header(spec.all_tensors(), DType::kBFloat16).size();
  EXPECT_THAT(
      verdict(whole.substr(0, whole.size() - 1234)),
      AllOf(HasSubstr("model.safetensors: "), HasSubstr("so 1,234 bytes are missing"), HasSubstr("download it again")));
  for (const std::size_t kept :
       {std::size_t{0}, std::size_t{8}, std::size_t{9}, header - 1, header, whole.size() - 1}) {
    EXPECT_THAT(verdict(whole.substr(0, kept)), HasSubstr("truncated")) << kept;
  }
  EXPECT_TRUE(rc::check([&] {
    std::string changed = whole;
    const std::size_t at = *rc::gen::resize(100, rc::gen::inRange<std::size_t>(0, header));
    changed[at] = *rc::gen::distinctFrom(rc::gen::elementOf(std::string("0123456789-.e\"\\[]{},:x\xff")), whole[at]);
    const bool in_metadata = at > whole.find("format") - 1 && at < whole.find("pt\"") + 2;
    RC_ASSERT(!verdict(changed, spec).empty() || in_metadata);
  }));
}

TEST(WeightIndex, MalformedHeadersAreRefusedWithTheCause) {
  const auto entry = [](const std::string& name, const std::string& shape, const std::string& range) {
    return "\"" + name + R"(":{"dtype":"F32","shape":[)" + shape + R"(],"data_offsets":[)" + range + "]}";
  };
  const std::string first = "{" + entry("a", "2", "0,8");
  for (const auto& [file, words] : std::vector<std::pair<std::string, std::string>>{
           {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
           {"<!DOCTYPE html><html>", "not a safetensors file"},
           {std::string(8, '\xff') + "{}", "the limit is"},
           {raw_file("{\"a\":" + std::string(100000, '['), 0), "nested more than"},
           {raw_file(R"({"a":1})", 0), "lacks a valid"},
           {raw_file(first + "}", 9), "1 byte after its last tensor"},
           {raw_file(first + "," + entry("a", "2", "0,8") + "}", 8), "twice"},
           {raw_file(first + "," + entry("b", "2", "4,12") + "}", 12), "overlaps"},
           {raw_file(first + "," + entry("b", "2", "12,20") + "}", 20), "gap"},
           {raw_file("{" + entry("a", "-2", "0,8") + "}", 8), "lacks a valid"},
           {raw_file("{" + entry("a", "4294967296,4294967296", "0,0") + "}", 0), "does not fit its shape"}}) {
    EXPECT_THAT(verdict(file), HasSubstr(words));
  }
}

TEST(WeightIndex, AFolderWithoutUsableWeightsSaysWhatToDo) {
  const TempDir dir;
  const auto message = [&] { return refusal([&] { index_weights(dir.path(), tiny_spec()); }); };
  EXPECT_THAT(message(), HasSubstr("has no weights"));
  dir.write("pytorch_model.bin", "PK");
  EXPECT_THAT(message(), HasSubstr("truncated"));
  for (const std::string shard : {"../x", "a/../../x", "/x", "", ".", R"(a\u0000b)"}) {
    dir.write(kShardIndexFile, R"({"weight_map": {"a": ")" + shard + "\"}}");
    EXPECT_THAT(message(), HasSubstr("not a file inside")) << shard;
  }
  dir.write(kShardIndexFile, R"({"weight_map": {"a": "one", "b": "two"}})");
  dir.write("one", file_of({{"a", {1}}}));
  EXPECT_THAT(message(), HasSubstr("two: this shard is missing"));
  dir.write("two", file_of({{"a", {1}}, {"b", {1}}}));
  EXPECT_THAT(message(), HasSubstr("is also in one"));
}

}  // namespace
}  // namespace shardfit
