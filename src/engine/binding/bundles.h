// Bundles: parameters that are gathered and reduced together. A bundle is one flat run, which is cut into groups of a
// bounded size, so that a large embedding does not set the size of the gradients' ring.
#pragma once

#include <string>
#include <vector>

#include "device/tiered_array.h"
#include "shard/groups.h"

namespace shardfit {

struct Bundle {
  struct Parameter {
    std::string name;
    int64_t elements = 0;
    int64_t offset = 0;  // Within the bundle.
  };

  std::string name;
  bool trained = false;
  std::vector<Parameter> parameters;

  int first_parameter = 0;  // Counted over all bundles.
  int first_group = 0;      // Among the trained groups, or the frozen ones.
  int end_group = 0;
  int64_t elements = 0;  // Of its groups.
};

struct BundleGroups {
  std::vector<Group> groups;
  std::vector<std::vector<int>> parameters;  // Of each segment of each group, counted over all bundles.
  int64_t elements = 0;
  int64_t largest = 0;
};

struct BundleLayout {
  // Of each bundle it takes the name, `trained`, and the parameters' names and sizes, and fills in the rest.
  BundleLayout(std::vector<Bundle> described, int ranks, int64_t most_group_elements);

  const BundleGroups& set(bool of_trained) const { return of_trained ? trained : frozen; }

  std::vector<Bundle> bundles;
  BundleGroups trained;
  BundleGroups frozen;
};

// The part of a segment that lies within some range of its group.
struct SegmentPart {
  const Segment& segment;
  int parameter;
  int64_t first;  // Within the tensor.
  Range place;    // Counted from the start of the range.
};

std::vector<SegmentPart> parts_within(const BundleGroups& set, int group, Range range);

}  // namespace shardfit
