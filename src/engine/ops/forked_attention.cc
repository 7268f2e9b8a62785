#include "ops/forked_attention.h"

#include <ATen/ops/cat.h>

#include "base/error.h"
#include "device/tiered_array.h"

namespace shardfit::ops {
namespace {

// Where the tokens lie when each is held once, and when each row is whole.
class Folds {
 public:
  // A shared start.
  struct Repeat {
    Range folded;
    Range unfolded;  // Its second place.
  };

  Folds(const PackedRows& rows, int64_t tokens) {
    SHARDFIT_ASSERT(rows.shared.size() + 1 == rows.bounds.size() && rows.shared.front() == 0);
    int64_t saved = 0;
    int64_t begin = 0;  // Of the run of tokens that has no repeat, unfolded.
    const auto end_run = [&](int64_t end) {
      kept_.push_back({begin, end});
      sources_.push_back(kept_.back().shifted(-saved));
    };
    for (std::size_t row = 1; row < rows.shared.size(); ++row) {
      const Range start{0, rows.shared[row]};
      if (start.size() == 0) continue;
      SHARDFIT_ASSERT(rows.shared[row - 1] == 0 && start.size() <= rows.bounds[row] - rows.bounds[row - 1]);
      end_run(rows.bounds[row]);
      repeats_.push_back({start.shifted(rows.bounds[row - 1] - saved), start.shifted(rows.bounds[row])});
      sources_.push_back(repeats_.back().folded);
      saved += start.size();
      begin = repeats_.back().unfolded.end;
    }
    end_run(rows.bounds.back());
    SHARDFIT_ASSERT(rows.bounds.back() - saved == tokens);
  }

  const std::vector<Repeat>& repeats() const { return repeats_; }

  // Along `dim`, which counts tokens. Each is one kernel.
  Tensor unfold(const Tensor& folded, int64_t dim = 0) const { return at::cat(views(folded, sources_, dim), dim); }
  void fold(Tensor folded, const Tensor& unfolded, int64_t dim = 0) const {
    at::cat_out(folded, views(unfolded, kept_, dim), dim);
  }

  AttentionShape unfold(AttentionShape shape) const {
    if (shape.dropout.active()) shape.dropout.keys = unfold(shape.dropout.keys);
    return shape;
  }

 private:
  static std::vector<Tensor> views(const Tensor& x, const std::vector<Range>& runs, int64_t dim) {
    std::vector<Tensor> all;
    all.reserve(runs.size());
    for (const Range run : runs) all.push_back(x.narrow(dim, run.begin, run.size()));
    return all;
  }

  std::vector<Range> sources_;  // The folded runs that make up the whole rows.
  std::vector<Range> kept_;     // The unfolded runs that are no repeat.
  std::vector<Repeat> repeats_;
};

}  // namespace

void forked_attention(const Form& form, const Tensor& out, const Tensor& log_sums, const Tensor& qkv,
                      const PackedRows& rows, const AttentionShape& shape) {
  const Folds folds(rows, qkv.size(0));
  const Tensor whole_out = out.new_empty({rows.bounds.back(), out.size(1)});
  const Tensor whole_sums = log_sums.new_empty({log_sums.size(0), rows.bounds.back()});
  form.attention(whole_out, whole_sums, folds.unfold(qkv), rows, folds.unfold(shape));
  folds.fold(out, whole_out);
  folds.fold(log_sums, whole_sums, 1);
}

// A repeat's own outputs were dropped, and so have no gradient. Its keys and values have one, from the rest of its row.
void forked_attention_backward(const Form& form, const Tensor& qkv, const Tensor& d_out, const Tensor& out,
                               const Tensor& log_sums, const PackedRows& rows, const AttentionShape& shape) {
  const Folds folds(rows, qkv.size(0));
  const Tensor whole = folds.unfold(qkv);
  const Tensor upstream = folds.unfold(d_out);
  for (const Folds::Repeat& repeat : folds.repeats()) slice(upstream, repeat.unfolded).zero_();
  form.attention_backward(whole, upstream, folds.unfold(out), folds.unfold(log_sums, 1), rows, folds.unfold(shape));
  folds.fold(qkv, whole);
  for (const Folds::Repeat& repeat : folds.repeats()) slice(qkv, repeat.folded).add_(slice(whole, repeat.unfolded));
}

}  // namespace shardfit::ops
