#include <gtest/gtest.h>

#include <set>

#include "model/context.h"

namespace shardfit {
namespace {

TEST(DropoutSites, NoTwoAreTheSameHoweverManyAdaptersALayerHas) {
  std::set<std::uint32_t> sites{site_of(0, Site::kEmbedding)};
  for (const int64_t layer : {int64_t{0}, int64_t{1}, int64_t{2}, kMaxLayers - 1}) {
    for (const Site site : {Site::kMixer, Site::kMixerOut, Site::kFeedForwardOut}) {
      EXPECT_TRUE(sites.insert(site_of(layer, site)).second);
    }
    for (int64_t adapter = 0; adapter < 3000; ++adapter) {
      ASSERT_TRUE(sites.insert(site_of(layer, Site::kFirstAdapter, adapter)).second) << layer << ", " << adapter;
    }
  }
}

// A resumed run must draw the masks that it would have drawn under the release that saved it.
TEST(DropoutSites, TheFirst64OfALayerKeepTheirNumbers) {
  EXPECT_EQ(site_of(0, Site::kEmbedding), 0U);
  EXPECT_EQ(site_of(3, Site::kFeedForwardOut), 3U * 64 + 3);
  EXPECT_EQ(site_of(1023, Site::kFirstAdapter, 59), 1023U * 64 + 63);
}

}  // namespace
}  // namespace shardfit
