#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "checkpoint/checkpoint_folders.h"
#include "checkpoint/output_folder.h"
#include "checkpoint/state_file.h"
#include "support/files.h"

namespace shardfit {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

Manifest sample() {
  Manifest manifest{.launch = "a", .state = {.step = 7, .loss_scale = 0.1, .plateau_losses = {1.0 / 3, HUGE_VAL}}};
  manifest.state.standings = {.metric = "loss", .best = Scored{4, 1.0 / 7}};
  manifest.batch.ranks = 4;
  manifest.batch.shuffle_seed = -1;
  manifest.placement.limits = {8, 7, 2, 4};
  manifest.files = {{"model.safetensors", CheckedFile::Role::kWeights, {12}, "ab"}};
  manifest.state.trend.add(7, 1.0 / 3, 1);
  manifest.provenance.stretches.push_back({4, {{"seed", "1"}}});
  return manifest;
}

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  return text.replace(text.find(from), from.size(), to);
}

// The value that the xxHash project publishes.
TEST(Checksum, IsXxh3With128Bits) { EXPECT_EQ(checksum_of(std::string_view()), "99aa06d3014798d86001c324468d497f"); }

TEST(Manifest, KeepsEveryNumberExactly) {
  const std::string text = manifest_text(sample());
  check_manifest_checksum(text, "m");
  const Manifest read = parse_manifest(text, "m");
  EXPECT_EQ(manifest_text(read), text);
  EXPECT_EQ(read.state.plateau_losses[0], 1.0 / 3);
  EXPECT_FALSE(std::isfinite(read.state.plateau_losses[1]));
}

TEST(Manifest, NoFlippedBitAndNoCutGoesUnnoticed) {
  const std::string text = manifest_text(sample());
  for (std::size_t byte = 0; byte < text.size(); ++byte) {
    std::string flipped = text;
    flipped[byte] = static_cast<char>(flipped[byte] ^ (1 << byte % 8));
    EXPECT_THROW(check_manifest_checksum(flipped, "m"), UserError);
    EXPECT_THROW(check_manifest_checksum(text.substr(0, byte), "m"), UserError);
  }
}

TEST(Manifest, RefusesWhatItCannotActOn) {
  const auto refuses = [](std::string_view from, std::string_view to, const char* words) {
    EXPECT_THAT([&] { parse_manifest(replaced(manifest_text(sample()), from, to), "m"); },
                ThrowsMessage<UserError>(HasSubstr(words)));
  };
  refuses("\"version\": 1", "\"version\": 2", "format version 2, and this shardfit reads up to version 1");
  refuses("model.safetensors", "../model.safetensors", "is not a file inside the checkpoint");
  refuses("\"step\": 7", "\"step\": -7", "state.step");
  refuses("\"step\": 7", "\"step\": 18446744073709551615", "state.step");
  refuses("\"ranks\": 4", "\"rank\": 4", "\"batch.ranks\" is missing");
}

TEST(StateFiles, AnyRangeIsReadAcrossTheRanksThatWroteIt) {
  const test::TempDir folder;
  std::filesystem::create_directory(folder.path() / kStateFolder);
  std::vector<float> values(10);
  std::iota(values.begin(), values.end(), 0.F);
  Manifest manifest;
  for (const auto& [rank, first, count] : {std::tuple(0, 0, 3), std::tuple(1, 3, 1), std::tuple(2, 4, 6)}) {
    StateWriter writer(folder.path(), rank, {{kMasters, "a/b@c", first, count}});
    writer.append(std::span(values).subspan(first, count));
    manifest.files.push_back(writer.finish());
    EXPECT_EQ(manifest.files.back().checksum,
              checksum_of(File::open_for_reading(folder.path() / state_file_name(rank))));
  }
  const StateReader reader(folder.path(), manifest, [](const StatePiece& /*piece*/) { return true; });
  for (int first = 0; first < 10; ++first) {
    for (int end = first; end <= 10; ++end) {
      std::vector<float> read(end - first);
      reader.read(kMasters, "a/b@c", first, read);
      EXPECT_EQ(read, std::vector(values.begin() + first, values.begin() + end));
    }
  }
  const StateReader with_gap(folder.path(), manifest, [](const StatePiece& piece) { return piece.first != 3; });
  EXPECT_THAT([&] { with_gap.read(kMasters, "a/b@c", 0, values); }, ThrowsMessage<UserError>(HasSubstr("element 3")));
}

TEST(Pruning, KeepsTheNewestTheSparedAndWhatIsNotThisRuns) {
  const auto left = [](int64_t limit, const std::set<int64_t>& spared) {
    const test::TempDir folder;
    write_file(folder.path() / "checkpoint-1/trainer_state.json", "");
    for (const int step : {2, 3, 9, 10, 11, 50}) {
      Manifest manifest = sample();
      manifest.provenance.run = step == 3 ? 6 : 7;
      write_file(checkpoint_folder(folder.path(), step) / kManifestFile, manifest_text(manifest));
    }
    prune_checkpoints(folder.path(), 7, limit, 11, spared);
    std::vector<int64_t> steps;
    for (const Path& path : checkpoints_in(folder.path())) steps.push_back(step_of_checkpoint(path).value_or(0));
    return steps;
  };
  EXPECT_THAT(left(0, {}), ElementsAre(50, 11, 10, 9, 3, 2, 1));
  EXPECT_THAT(left(2, {}), ElementsAre(50, 11, 10, 3, 1));
  EXPECT_THAT(left(1, {2, 9}), ElementsAre(50, 11, 9, 3, 2, 1));
  EXPECT_THAT(left(3, {2}), ElementsAre(50, 11, 10, 3, 2, 1));
  EXPECT_THAT(left(2, {5}), ElementsAre(50, 11, 10, 3, 1));  // The best is in another folder.
}

}  // namespace
}  // namespace shardfit
