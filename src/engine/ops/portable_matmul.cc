// Matrix products through BLAS and cuBLAS.
#include <ATen/Context.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include <algorithm>
#include <mutex>

#include "ops/portable.h"

namespace shardfit::ops {
namespace {

// What BLAS multiplies the old result by. With 0 it does not read it, so a NaN there does no harm.
int beta_of(Into into) { return into == Into::kAdd ? 1 : 0; }

// The operands and the result have one type.
void plain_matmul(Tensor out, const Tensor& a, const Tensor& b, Into into, double scale) {
  if (into == Into::kReplace && scale == 1) {
    at::mm_out(out, a, b);
  } else {
    at::addmm_out(out, out, a, b, beta_of(into), scale);
  }
}

// ---- 16-bit operands at the speed of fp32: square panels are widened, and multiplied by the fp32 BLAS.

constexpr int64_t kPanelSide = 1024;
constexpr int64_t kPanelElements = kPanelSide * kPanelSide;

// The length of the equal parts into which a dimension is cut; a thin last panel would run slowly.
int64_t panel_side(int64_t size) { return round_up(ceil_div(size, ceil_div(size, kPanelSide)), 16); }

Tensor block(const Tensor& x, int64_t row, int64_t rows, int64_t column, int64_t columns) {
  return x.slice(0, row, row + rows).slice(1, column, column + columns);
}

// An fp32 stand-in for a block of a 16-bit matrix, stored in the same order, so that no copy transposes.
class Panel {
 public:
  Panel(const Tensor& memory, const Tensor& narrow)
      : transposed_(narrow.stride(1) != 1),
        narrow_(transposed_ ? narrow.t() : narrow),
        wide_(memory.narrow(0, 0, narrow.numel()).view(narrow_.sizes())) {}

  Tensor view() const { return transposed_ ? wide_.t() : wide_; }
  Tensor load() const {
    wide_.copy_(narrow_, /*non_blocking=*/true);
    return view();
  }
  void store() const { narrow_.copy_(wide_, /*non_blocking=*/true); }

 private:
  bool transposed_;
  Tensor narrow_;
  Tensor wide_;
};

void widened_matmul(const Tensor& out, const Tensor& a, const Tensor& b, Into into, double scale) {
  const std::vector<Tensor> memory = out.new_empty({3 * kPanelElements}, at::kFloat).split(kPanelElements);
  const int64_t rows = panel_side(a.size(0));
  const int64_t depth = panel_side(a.size(1));
  const int64_t columns = panel_side(b.size(1));
  Tensor wide_a;
  Tensor wide_b;
  const auto multiply = [&](const Tensor& sums, int64_t row, int64_t column) {
    for (int64_t k = 0; k < a.size(1); k += depth) {
      // With one panel in depth, that of a serves a whole row of results.
      if (column == 0 || depth < a.size(1)) wide_a = Panel(memory[0], block(a, row, rows, k, depth)).load();
      wide_b = Panel(memory[1], block(b, k, depth, column, columns)).load();
      plain_matmul(sums, wide_a, wide_b, k == 0 ? into : Into::kAdd, scale);
    }
  };
  for (int64_t row = 0; row < out.size(0); row += rows) {
    for (int64_t column = 0; column < out.size(1); column += columns) {
      const Tensor result = block(out, row, rows, column, columns);
      if (out.scalar_type() == at::kFloat) {
        multiply(result, row, column);
      } else {
        const Panel sums(memory[2], result);
        multiply(into == Into::kAdd ? sums.load() : sums.view(), row, column);
        sums.store();
      }
    }
  }
}

// ---- CUDA

// By default cuBLAS may keep partial sums in 16 bits, and many containers switch TF32 on.
void require_fp32_sums() {
  static std::once_flag once;
  std::call_once(once, [] {
    at::globalContext().setAllowBF16ReductionCuBLAS(false);
    at::globalContext().setAllowFP16ReductionCuBLAS(false);
    at::globalContext().setAllowTF32CuBLAS(false);
  });
}

// Before sm80, ATen refuses an fp32 result of bf16 operands. Asked once, since a process drives one card.
bool bf16_gives_fp32(const Tensor& like) {
  static const bool gives = [&] {
    const Tensor probe = like.new_zeros({8, 8});
    try {
      return at::mm(probe, probe, at::kFloat).defined();
    } catch (const c10::OutOfMemoryError&) {
      throw;
    } catch (const c10::Error&) {
      return false;
    }
  }();
  return gives;
}

// Returns false if cuBLAS cannot do it.
bool cublas_matmul(Tensor out, const Tensor& a, const Tensor& b, Into into, double scale) {
  if (out.scalar_type() == a.scalar_type()) {
    plain_matmul(out, a, b, into, scale);
  } else if (a.scalar_type() == at::kBFloat16 && !bf16_gives_fp32(a)) {
    return false;
  } else if (into == Into::kReplace && scale == 1) {
    at::mm_out(out, a, b, at::kFloat);
  } else {
    at::addmm_out(out, out, a, b, at::kFloat, beta_of(into), scale);
  }
  return true;
}

}  // namespace

void portable::matmul(const Tensor& out, const Tensor& a, const Tensor& b, Into into, double scale) {
  if (out.is_cuda()) require_fp32_sums();
  // ATen would take a result of one row for a bias, and add it in cuBLASLt's epilogue, as if of the operands' type.
  if (out.is_cuda() && into == Into::kAdd && out.size(0) == 1) {
    const Tensor row = out.new_empty(out.sizes(), at::kFloat);
    portable::matmul(row, a, b, Into::kReplace, scale);
    out.add_(row);
    return;
  }
  if (a.scalar_type() == at::kFloat) return plain_matmul(out, a, b, into, scale);
  if (out.is_cuda() && cublas_matmul(out, a, b, into, scale)) return;
  widened_matmul(out, a, b, into, scale);
}

}  // namespace shardfit::ops
