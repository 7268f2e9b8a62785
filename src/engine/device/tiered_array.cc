#include "device/tiered_array.h"

#include <algorithm>
#include <string>

#include "base/error.h"

namespace shardfit {
namespace {

template <class Action>
void on_offload_disk(const Action& action) {
  try {
    action();
  } catch (const RunError& error) {
    throw RunError(std::string("the offload disk failed, so the run stops without a result. ") + error.what());
  }
}

}  // namespace

Range overlap(Range a, Range b) {
  const int64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

std::vector<Range> chunks_of(Range range, int64_t size) {
  std::vector<Range> chunks;
  for (int64_t at = range.begin; at < range.end; at += size) chunks.push_back({at, std::min(at + size, range.end)});
  return chunks;
}

TieredArray::TieredArray(Tensor device, Tensor host, DiskExtent disk)
    : device_(std::move(device)), host_(std::move(host)), disk_(disk) {}

Range TieredArray::range_of(Tier tier) const {
  const int64_t in_memory = device_.numel() + host_.numel();
  if (tier == Tier::kDevice) return {0, device_.numel()};
  if (tier == Tier::kHost) return {device_.numel(), in_memory};
  return {in_memory, in_memory + disk_.size.count / device_.element_size()};
}

Tensor TieredArray::view(Tier tier, Range range) const {
  SHARDFIT_ASSERT(tier != Tier::kDisk && holds(tier, range));
  return slice(tier == Tier::kDevice ? device_ : host_, range.shifted(-range_of(tier).begin));
}

Bytes TieredArray::file_offset(Range range) const {
  SHARDFIT_ASSERT(holds(Tier::kDisk, range));
  return disk_.offset + Bytes{device_.element_size()} * (range.begin - range_of(Tier::kDisk).begin);
}

void TieredArray::read(Range range, const Tensor& into) const {
  on_offload_disk(
      [&] { disk_.file->read_at(file_offset(range), into.data_ptr(), {range.size() * into.element_size()}); });
}

void TieredArray::write(Range range, const Tensor& from) const {
  on_offload_disk(
      [&] { disk_.file->write_at(file_offset(range), from.const_data_ptr(), {range.size() * from.element_size()}); });
}

}  // namespace shardfit
