// Preloaded, it gives every step a wait that it should not have: a look-up first reads its indices on the host.
#include <ATen/core/Tensor.h>
#include <ATen/ops/index_select.h>

at::Tensor at::_ops::index_select::call(const Tensor& self, int64_t dim, const Tensor& index) {
  index.cpu();
  Tensor result = self.new_empty({0});
  return at::index_select_out(result, self, dim, index);
}
