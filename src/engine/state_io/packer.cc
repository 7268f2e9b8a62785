#include "state_io/packer.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstring>

#include "ops/packed.h"
#include "shard/formats.h"
#include "state_io/load.h"

namespace shardfit {
namespace {

constexpr int64_t kPackedAtOnce = int64_t{1} << 16;  // Elements, which stay in the cache. At least one record.

// A coding may have to read far more than it gives: any run of an MXFP4 matrix takes a little of each stored row.
int64_t packed_at_once(const StoredTensor& stored) {
  return stored.coding && !stored.coding->format().packed() ? 8 * kPackedAtOnce : kPackedAtOnce;
}

// ATen sums up to this many on one thread, and so in one order. For a matrix with no more blocks, the mean then has the
// very bits that bitsandbytes gets on this processor.
constexpr int64_t kScalesSummedAtOnce = 32768;

std::span<float> floats_of(const Tensor& flat) {
  return {flat.data_ptr<float>(), static_cast<std::size_t>(flat.numel())};
}

template <class Action>
void in_parallel(const std::vector<Range>& chunks, const Action& action) {
  at::parallel_for(0, std::ssize(chunks), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) action(chunks[i]);
  });
}

}  // namespace

Tensor Packer::read_floats(const Segment& segment, Range elements) const {
  const StoredTensor& stored = index_.at(segment.name);
  const Range in_tensor = elements.shifted(segment.tensor_offset);
  Tensor floats = at::empty({elements.size()}, at::kFloat);
  const Tensor loaded = at::empty({elements.size()}, scalar_type(compute_));
  read_stored(segment.name, stored, in_tensor, loaded, floats, compute_);
  ops::convert(floats, loaded);
  return floats;
}

float Packer::mean_scale(const Segment& segment) {
  if (averaged_ == &segment) return mean_scale_;
  const int64_t block = segment.format.block;
  double sum = 0;
  for (const Range run : chunks_of({0, segment.elements}, kScalesSummedAtOnce * block)) {
    const Tensor scales = at::empty({ceil_div(run.size(), block)}, at::kFloat);
    in_parallel(chunks_of(run, round_up(packed_at_once(index_.at(segment.name)), block)), [&](Range chunk) {
      ops::block_scales(floats_of(scales).subspan((chunk.begin - run.begin) / block, ceil_div(chunk.size(), block)),
                        floats_of(read_floats(segment, chunk)), block);
    });
    sum += scales.sum().item<double>();
  }
  averaged_ = &segment;
  mean_scale_ = static_cast<float>(sum) / static_cast<float>(ceil_div(segment.elements, block));
  return mean_scale_;
}

// Here and below, `wanted` counts the segment's bytes.
void Packer::load_plain(const Segment& segment, Range wanted, const Tensor& into) const {
  const int64_t width = size_of(segment.format.type).count;
  const Range elements{wanted.begin / width, wanted.end / width};
  const Tensor values = into.view(scalar_type(segment.format.type));
  const Tensor raw = at::empty({kPackedAtOnce}, at::kFloat);
  for (const Range chunk : chunks_of(elements, kPackedAtOnce)) {
    read_stored(segment.name, index_.at(segment.name), chunk.shifted(segment.tensor_offset),
                slice(values, chunk.shifted(-elements.begin)), raw, compute_);
  }
}

void Packer::load_records(const Segment& segment, Range wanted, std::uint8_t* into) {
  const Format& format = segment.format;
  const StoredTensor& stored = index_.at(segment.name);
  const bool is_stored = stored.coding && stored.coding->format() == format && stored.elements == segment.elements;
  const float mean = format.nested && !is_stored ? mean_scale(segment) : 0;
  const int64_t each = format.record_elements();
  const Range elements{wanted.begin / format.record_size().count * each,
                       std::min(ceil_div(wanted.end, format.record_size().count) * each, segment.elements)};
  in_parallel(chunks_of(elements, round_up(packed_at_once(stored), each)), [&](Range chunk) {
    const Range bytes{format.size(chunk.begin).count, format.size(chunk.end).count};
    std::vector<std::uint8_t> records(bytes.size());
    if (is_stored) {
      stored.coding->read_records(chunk.begin, chunk.size(), records.data());
    } else {
      ops::pack(records.data(), floats_of(read_floats(segment, chunk)), format, mean);
    }
    const Range part = overlap(bytes, wanted);
    std::memcpy(into + (part.begin - wanted.begin), records.data() + (part.begin - bytes.begin), part.size());
  });
}

void Packer::load(const Group& group, Range wanted, const Tensor& into) {
  const Tensor bytes = into.zero_().view(at::kByte);
  const Range all = Range{0, bytes.numel()}.shifted((size_of(kPackedWord) * wanted.begin).count);
  for (const Segment& segment : group.segments) {
    const int64_t start = segment.stored_at.count;
    const Range part = overlap(all, Range{0, segment.format.size(segment.elements).count}.shifted(start));
    if (part.size() == 0) continue;
    const Tensor place = slice(bytes, part.shifted(-all.begin));
    if (segment.format.packed()) {
      load_records(segment, part.shifted(-start), place.data_ptr<std::uint8_t>());
    } else {
      load_plain(segment, part.shifted(-start), place);
    }
  }
}

}  // namespace shardfit
