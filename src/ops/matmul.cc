// Matrix products, in both forms.
#include <ATen/Context.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/mm.h>

#include <algorithm>
#include <mutex>

#include "ops/cpu.h"
#include "ops/portable.h"

namespace shardfit::ops {
namespace {

// The operands and the result have one type.
void plain_matmul(Tensor out, const Tensor& a, const Tensor& b, Into into) {
  if (into == Into::kAdd) {
    at::addmm_out(out, out, a, b);
  } else {
    at::mm_out(out, a, b);
  }
}

// ---- 16-bit operands at the speed of fp32: square panels are widened, and multiplied by the fp32 BLAS.

constexpr int64_t kPanelSide = 1024;
constexpr int64_t kPanelElements = kPanelSide * kPanelSide;
static_assert(3 * kPanelElements <= kWidenElements);

// Copies between types. Both matrices have contiguous rows.
using CopyMatrix = void (*)(const Tensor& to, const Tensor& from);

// The length of the equal parts into which a dimension is cut; a thin last panel would run slowly.
int64_t panel_side(int64_t size) { return round_up(ceil_div(size, ceil_div(size, kPanelSide)), 16); }

Tensor block(const Tensor& x, int64_t row, int64_t rows, int64_t column, int64_t columns) {
  return x.slice(0, row, row + rows).slice(1, column, column + columns);
}

// An fp32 stand-in for a block of a 16-bit matrix, stored in the same order, so that no copy transposes.
class Panel {
 public:
  Panel(const Tensor& memory, const Tensor& narrow, CopyMatrix copy)
      : transposed_(narrow.stride(1) != 1),
        narrow_(transposed_ ? narrow.t() : narrow),
        wide_(memory.narrow(0, 0, narrow.numel()).view(narrow_.sizes())),
        copy_(copy) {}

  Tensor view() const { return transposed_ ? wide_.t() : wide_; }
  Tensor load() const {
    copy_(wide_, narrow_);
    return view();
  }
  void store() const { copy_(narrow_, wide_); }

 private:
  bool transposed_;
  Tensor narrow_;
  Tensor wide_;
  CopyMatrix copy_;
};

void widened_matmul(const Tensor& out, const Tensor& a, const Tensor& b, Into into, const Tensor& scratch,
                    CopyMatrix copy) {
  const std::vector<Tensor> memory = scratch.view(-1).narrow(0, 0, 3 * kPanelElements).split(kPanelElements);
  const int64_t rows = panel_side(a.size(0));
  const int64_t depth = panel_side(a.size(1));
  const int64_t columns = panel_side(b.size(1));
  Tensor wide_a;
  Tensor wide_b;
  const auto multiply = [&](const Tensor& sums, int64_t row, int64_t column) {
    for (int64_t k = 0; k < a.size(1); k += depth) {
      // With one panel in depth, that of a serves a whole row of results.
      if (column == 0 || depth < a.size(1)) wide_a = Panel(memory[0], block(a, row, rows, k, depth), copy).load();
      wide_b = Panel(memory[1], block(b, k, depth, column, columns), copy).load();
      plain_matmul(sums, wide_a, wide_b, k == 0 ? into : Into::kAdd);
    }
  };
  for (int64_t row = 0; row < out.size(0); row += rows) {
    for (int64_t column = 0; column < out.size(1); column += columns) {
      const Tensor result = block(out, row, rows, column, columns);
      if (out.scalar_type() == at::kFloat) {
        multiply(result, row, column);
      } else {
        const Panel sums(memory[2], result, copy);
        multiply(into == Into::kAdd ? sums.load() : sums.view(), row, column);
        sums.store();
      }
    }
  }
}

// Where thin_matmul() measured faster, on AVX2. In fp32 that is only a result too narrow for BLAS's own kernels.
// Few rows do not count if the large operand would have to be transposed.
bool is_thin(const Tensor& a, const Tensor& b) {
  if (a.scalar_type() == at::kFloat) return b.size(1) < 16;
  constexpr int64_t kThin = 32;
  return b.size(0) <= kThin || b.size(1) <= kThin || (a.size(0) <= kThin && b.stride(1) == 1);
}

// ---- CUDA

// By default cuBLAS may keep partial sums in 16 bits.
void require_fp32_sums() {
  static std::once_flag once;
  std::call_once(once, [] {
    at::globalContext().setAllowBF16ReductionCuBLAS(false);
    at::globalContext().setAllowFP16ReductionCuBLAS(false);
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
bool cublas_matmul(Tensor out, const Tensor& a, const Tensor& b, Into into) {
  require_fp32_sums();
  if (out.scalar_type() == a.scalar_type()) {
    plain_matmul(out, a, b, into);
  } else if (a.scalar_type() == at::kBFloat16 && !bf16_gives_fp32(a)) {
    return false;
  } else if (into == Into::kAdd) {
    at::addmm_out(out, out, a, b, at::kFloat);
  } else {
    at::mm_out(out, a, b, at::kFloat);
  }
  return true;
}

}  // namespace

void cpu::matmul(const Tensor& out, const Tensor& a, const Tensor& b, Into into, const Tensor& scratch) {
  if (is_thin(a, b)) return thin_matmul(out, a, b, into);
  if (a.scalar_type() == at::kFloat) return plain_matmul(out, a, b, into);
  widened_matmul(out, a, b, into, scratch, convert_matrix);
}

void portable::matmul(const Tensor& out, const Tensor& a, const Tensor& b, Into into, const Tensor& /*scratch*/) {
  if (a.scalar_type() == at::kFloat) return plain_matmul(out, a, b, into);
  if (out.is_cuda() && cublas_matmul(out, a, b, into)) return;
  widened_matmul(out, a, b, into, out.new_empty({kWidenElements}, at::kFloat),
                 [](const Tensor& to, const Tensor& from) { to.copy_(from, /*non_blocking=*/true); });
}

}  // namespace shardfit::ops
