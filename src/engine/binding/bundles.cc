#include "binding/bundles.h"

#include <algorithm>

namespace shardfit {
namespace {

constexpr int64_t kParameterAlignment = 128;  // Elements. cuBLAS and cuDNN choose slower kernels below 256 bytes.

void add_group(const Bundle& bundle, Range range, BundleGroups& set) {
  Group& group = set.groups.emplace_back();
  std::vector<int>& parameters = set.parameters.emplace_back();
  group.elements = range.size();
  for (int i = 0; i < std::ssize(bundle.parameters); ++i) {
    const Bundle::Parameter& parameter = bundle.parameters[i];
    const Range part = overlap(range, Range{0, parameter.elements}.shifted(parameter.offset));
    if (part.size() == 0) continue;
    Segment& segment = group.segments.emplace_back();
    segment.name = parameter.name;
    segment.tensor_offset = part.begin - parameter.offset;
    segment.offset = part.begin - range.begin;
    segment.elements = part.size();
    parameters.push_back(bundle.first_parameter + i);
  }
  set.elements += group.elements;
  set.largest = std::max(set.largest, group.elements);
}

}  // namespace

BundleLayout::BundleLayout(std::vector<Bundle> described, int ranks, int64_t most_group_elements)
    : bundles(std::move(described)) {
  const int64_t grain = kBlockElements * ranks;
  int parameters = 0;
  for (Bundle& bundle : bundles) {
    int64_t end = 0;
    for (Bundle::Parameter& parameter : bundle.parameters) {
      parameter.offset = round_up(end, kParameterAlignment);
      end = parameter.offset + parameter.elements;
    }
    bundle.elements = round_up(end, grain);
    bundle.first_parameter = parameters;
    parameters += static_cast<int>(bundle.parameters.size());

    BundleGroups& into = bundle.trained ? trained : frozen;
    bundle.first_group = static_cast<int>(into.groups.size());
    const int64_t even = round_up(ceil_div(end, ceil_div(end, most_group_elements)), grain);
    for (const Range range : chunks_of({0, bundle.elements}, even)) add_group(bundle, range, into);
    bundle.end_group = static_cast<int>(into.groups.size());
  }
}

std::vector<SegmentPart> parts_within(const BundleGroups& set, int group, Range range) {
  std::vector<SegmentPart> parts;
  auto parameter = set.parameters[group].begin();
  for (const Segment& segment : set.groups[group].segments) {
    const Range part = overlap(range, Range{0, segment.elements}.shifted(segment.offset));
    if (part.size() > 0) {
      parts.push_back(
          {segment, *parameter, segment.tensor_offset + part.begin - segment.offset, part.shifted(-range.begin)});
    }
    ++parameter;
  }
  return parts;
}

}  // namespace shardfit
