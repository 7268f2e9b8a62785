#include "zero/shared_sums.h"

#include <ATen/Parallel.h>
#include <ATen/ops/add.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <span>
#include <vector>

#include "ops/ops.h"

namespace shardfit {
namespace {

// For each thread. A piece of the sum is still in the cache when it is measured.
constexpr int64_t kSummedAtOnce = int64_t{64} * 1024;
// Roughly what one core reads from memory. It decides only who does the work.
constexpr double kBytesPerSecond = 10e9;

}  // namespace

SharedSums::SharedSums(const Memory& memory, at::ScalarType stored, Collectives& shard_group)
    : ranks_(shard_group),
      rings_(memory.buffer("all_gradient_rings", at::kFloat).view({ranks_.size(), -1})),
      stored_(memory.buffer("all_gradients", stored).view({ranks_.size(), -1})),
      notes_(memory.buffer("gradient_notes", at::kByte)),
      scratch_(memory.buffer("received_shard", at::kFloat)) {}

void SharedSums::reduce(const Request& request) const {
  const std::span notes(static_cast<Note*>(notes_.data_ptr()), ranks_.size());
  Note& own = notes[ranks_.rank()];
  own = {Timeline::now(), at::get_num_threads(), request.rounding_seed, 0};
  ranks_.all_gather(notes_);

  // Ranks that arrive together do better to work side by side.
  const auto [first, last] = std::ranges::minmax_element(notes, {}, &Note::arrival);
  const bool helps = first->threads == last->threads &&
                     last->arrival - first->arrival > static_cast<double>(request.whole.nbytes()) / kBytesPerSecond;
  if (!helps || &*last != &own) make_sum(ranks_.rank(), request, own);
  if (helps && &*first == &own) make_sum(static_cast<int>(last - notes.begin()), request, *last);

  ranks_.all_gather(notes_);
  if (request.squares.defined()) request.squares.add_(own.squares);
}

// In the order of the CPU's collectives: the owner's term, and then those of the ranks behind it, backwards.
void SharedSums::make_sum(int owner, const Request& request, Note& note) const {
  const int64_t slot = request.whole.storage_offset() - rings_[ranks_.rank()].storage_offset();
  std::vector<Tensor> terms;
  for (int distance = 0; distance < ranks_.size(); ++distance) {
    const Tensor ring = rings_[(owner + ranks_.size() - distance) % ranks_.size()];
    terms.push_back(ranks_.shard(ring.narrow(0, slot, request.whole.numel()), owner));
  }
  const Tensor shard = slice(stored_[owner], request.stored);
  const Tensor squares = at::from_blob(&note.squares, {1}, at::kDouble);
  const bool in_place = request.replace && shard.scalar_type() == at::kFloat;

  for (const Range piece : chunks_of({0, shard.numel()}, kSummedAtOnce * at::get_num_threads())) {
    const Tensor stored = slice(shard, piece);
    Tensor sum = in_place ? stored : scratch_.narrow(0, 0, piece.size());
    at::add_out(sum, slice(terms[0], piece), slice(terms[1], piece));
    for (std::size_t term = 2; term < terms.size(); ++term) sum.add_(slice(terms[term], piece));
    if (!request.replace) {
      ops::accumulate(stored, sum, note.rounding_seed, request.stored.begin + piece.begin);
    } else if (!in_place) {
      ops::convert(stored, sum);
    }
    if (request.squares.defined()) ops::add_squares(squares, stored);
  }
}

}  // namespace shardfit
