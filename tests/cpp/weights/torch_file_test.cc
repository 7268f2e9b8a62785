// The files here are assembled by hand. tests/python/test_families.py reads those that PyTorch writes.
#include "weights/torch_file.h"

#include <rapidcheck.h>

#include "base/text.h"
#include "support/files.h"
#include "weights/pickle.h"
#include "weights/weight_index.h"

namespace shardfit {
namespace {

using namespace std::string_literals;
using test::refusal;
using test::TempDir;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr const char* kStorage = "aabbccddeeffgghhiijj";  // Ten 16-bit elements.

std::string field(uint64_t value, std::size_t width) { return {reinterpret_cast<const char*>(&value), width}; }
std::string text(const std::string& value) { return "X" + field(value.size(), 4) + value; }
std::string number(int64_t value) { return "\x8a\x08" + field(value, 8); }
std::string pair(int64_t a, int64_t b) { return number(a) + number(b) + "\x86"; }

// A key and its tensor, which views kStorage.
std::string item(const std::string& name, int64_t first, const std::string& shape, const std::string& strides) {
  return text(name) + "ctorch._utils\n_rebuild_tensor_v2\n((" + text("storage") + "ctorch\nHalfStorage\n" + text("0") +
         text("cpu") + number(10) + "tQ" + number(first) + shape + strides + "\x89" + "ccollections\nOrderedDict\n)RtR";
}

std::string dictionary(const std::string& items) { return "\x80\x02}q\0("s + items + "u."; }

// With zip64 fields throughout, which PyTorch writes only past 4 GiB.
std::string archive(const std::string& pickle) {
  const std::string see_zip64 = field(0xFFFFFFFF, 4);
  std::string members;
  std::string directory;
  for (const auto& [name, content] :
       {std::pair("x/data.pkl"s, pickle), std::pair("x/data/0"s, std::string(kStorage))}) {
    directory += join({"PK\1\2", std::string(16, '\0'), see_zip64, see_zip64, field(name.size(), 2), field(28, 2),
                       std::string(10, '\0'), see_zip64, name, field(1, 2), field(24, 2), field(content.size(), 8),
                       field(content.size(), 8), field(members.size(), 8)},
                      "");
    members += join({"PK\3\4", std::string(22, '\0'), field(name.size(), 2), field(5, 2), name, "ZZZZZ", content}, "");
  }
  return members + directory + "PK\6\6" + std::string(36, '\0') + field(directory.size(), 8) +
         field(members.size(), 8) + "PK\6\7" + field(0, 4) + field(members.size() + directory.size(), 8) + field(1, 4) +
         "PK\5\6" + std::string(16, '\xff') + field(0, 2);
}

std::string two_views() {
  return archive(dictionary(item("all", 0, pair(2, 5), pair(5, 1)) + item("part", 3, pair(1, 4), pair(99, 1))));
}

std::string pickle_verdict(const std::string& content) {
  const TempDir dir;
  return refusal([&] { read_weight_file(dir.write("weights.bin", content)); });
}

TEST(TorchFile, ViewsOfOneStorageAreFoundInAZip64Archive) {
  const TempDir dir;
  const std::string content = two_views();
  const auto tensors = read_weight_file(dir.write("weights.bin", content));
  const auto bytes_of = [&](const StoredTensor& t) { return content.substr(t.offset.count, 2 * t.elements); };
  EXPECT_EQ(bytes_of(tensors.at("all").tensor), kStorage);
  EXPECT_EQ(bytes_of(tensors.at("part").tensor), "ddeeffgg");
  EXPECT_THAT(tensors.at("part").shape, ElementsAre(1, 4));
  EXPECT_EQ(tensors.at("part").tensor.dtype, DType::kFloat16);
}

TEST(TorchFile, WhatCannotBeReadInPlaceIsRefusedWithTheCause) {
  const std::string good = item("a", 0, pair(2, 5), pair(5, 1));
  for (const auto& [content, words] : std::vector<std::pair<std::string, std::string>>{
           {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
           {"<!DOCTYPE html>", "not a file of PyTorch weights"},
           {two_views().substr(0, 300), "truncated"},
           {archive("\x80\x02"
                    "cbuiltins\nprint\n)R."),
            "\"builtins.print\""},
           {archive("\x80\x02]."), "another kind of object"},
           {archive(dictionary(text("epoch") + number(3))), "\"epoch\" is no tensor"},
           {archive(dictionary(text("itself") + "h\0"s)), "\"itself\" is no tensor"},
           {archive(dictionary(good + good)), "twice"},
           {archive(dictionary(item("a", 0, pair(2, 5), pair(1, 2)))), "not contiguous. Save it again"},
           {archive(dictionary(item("a", 1, pair(2, 5), pair(5, 1)))), "beyond its storage"},
           {archive(dictionary(item("a", -1, pair(2, 5), pair(5, 1)))), "lacks a valid"},
           {archive(dictionary(item("a", 0, pair(int64_t{1} << 62, 4), pair(0, 0)))), "lacks a valid"},
           {archive(dictionary(text(std::string(kMaxPickleText + 1, 'a')))), "overlong"},
           {archive(std::string(kMaxPickleValues + 1, 'N') + "."), "too many values"}}) {
    EXPECT_THAT(pickle_verdict(content), AllOf(HasSubstr("weights.bin: "), HasSubstr(words)));
  }
}

TEST(TorchFile, DamageIsRefusedOrLeavesEveryTensorInsideTheFile) {
  const std::string whole = two_views();
  const TempDir dir;
  EXPECT_TRUE(rc::check([&] {
    std::string changed = whole;
    for (int left = *rc::gen::inRange(1, 4); left > 0; --left) {
      changed[*rc::gen::resize(100, rc::gen::inRange<std::size_t>(0, whole.size()))] = *rc::gen::arbitrary<char>();
    }
    refusal([&] {
      for (const auto& [name, entry] : read_weight_file(dir.write("weights.bin", changed))) {
        const int64_t end = entry.tensor.offset.count + 2 * entry.tensor.elements;
        RC_ASSERT(entry.tensor.elements == 0 || end <= std::ssize(whole));
      }
    });
  }));
}

}  // namespace
}  // namespace shardfit
