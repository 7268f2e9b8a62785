// libcublas. A product is checked and counted, and not computed. Matrices are in column order.
#include <cublas_v2.h>

#include <algorithm>
#include <cstdint>
#include <utility>

#include "stand_in/card.h"
#include "stand_in/ledger.h"
#include "stand_in/queues.h"

struct cublasContext {
  cudaStream_t stream = nullptr;
  cublasMath_t math = CUBLAS_DEFAULT_MATH;
  cublasPointerMode_t pointers = CUBLAS_POINTER_MODE_HOST;
};

namespace stand_in {
namespace {

struct Operand {
  const void* first;
  cudaDataType type;
  int64_t leading;
  cublasOperation_t operation = CUBLAS_OP_N;
  int64_t batch_stride = 0;
};

// `rows` and `columns` are those after the operand's transposition.
void check(const Operand& operand, int64_t rows, int64_t columns, int64_t batches) {
  if (operand.operation != CUBLAS_OP_N) std::swap(rows, columns);
  if (operand.leading < std::max<int64_t>(rows, 1)) fail("a matrix's leading dimension is shorter than its columns");
  if (rows * columns * batches == 0) return;
  const int64_t element = operand.type == CUDA_R_64F ? 8 : operand.type == CUDA_R_32F ? 4 : 2;
  const int64_t elements = (batches - 1) * operand.batch_stride + (columns - 1) * operand.leading + rows;
  require_on_device(operand.first, elements * element, "a matrix product");
}

// c[m,n] = a[m,k] b[k,n]
cublasStatus_t product(cublasHandle_t handle, int64_t m, int64_t n, int64_t k, const Operand& a, const Operand& b,
                       const Operand& c, int64_t batches = 1) {
  check(a, m, k, batches);
  check(b, k, n, batches);
  check(c, m, n, batches);
  const bool tf32 = (handle->math & CUBLAS_TF32_TENSOR_OP_MATH) == CUBLAS_TF32_TENSOR_OP_MATH;
  const bool narrow = c.type == CUDA_R_16F || c.type == CUDA_R_16BF;
  if (tf32 || (narrow && (handle->math & CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION) == 0)) {
    count("other", "products that may round early");
  }
  count("other", "flop", 2 * m * n * k * batches);
  enqueue(handle->stream, "calls", "product");
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

extern "C" {

cublasStatus_t cublasCreate(cublasHandle_t* handle) { return *handle = new cublasContext(), CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasDestroy(cublasHandle_t handle) { return delete handle, CUBLAS_STATUS_SUCCESS; }

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  return handle->stream = stream, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t, void* workspace, std::size_t size) {
  return require_on_device(workspace, size, "cuBLAS's workspace"), CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t math) {
  return handle->math = math, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t* math) {
  return *math = handle->math, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetPointerMode(cublasHandle_t handle, cublasPointerMode_t mode) {
  return handle->pointers = mode, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGetPointerMode(cublasHandle_t handle, cublasPointerMode_t* mode) {
  return *mode = handle->pointers, CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m,
                                          int n, int k, const void*, const void* a, cudaDataType a_type, int lda,
                                          long long a_stride, const void* b, cudaDataType b_type, int ldb,
                                          long long b_stride, const void*, void* c, cudaDataType c_type, int ldc,
                                          long long c_stride, int batches, cublasComputeType_t, cublasGemmAlgo_t) {
  return product(handle, m, n, k, {a, a_type, lda, op_a, a_stride}, {b, b_type, ldb, op_b, b_stride},
                 {c, c_type, ldc, CUBLAS_OP_N, c_stride}, batches);
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k,
                            const void*, const void* a, cudaDataType a_type, int lda, const void* b,
                            cudaDataType b_type, int ldb, const void*, void* c, cudaDataType c_type, int ldc,
                            cublasComputeType_t, cublasGemmAlgo_t) {
  return product(handle, m, n, k, {a, a_type, lda, op_a}, {b, b_type, ldb, op_b}, {c, c_type, ldc});
}

cublasStatus_t cublasSgemmStridedBatched(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m,
                                         int n, int k, const float*, const float* a, int lda, long long a_stride,
                                         const float* b, int ldb, long long b_stride, const float*, float* c, int ldc,
                                         long long c_stride, int batches) {
  return product(handle, m, n, k, {a, CUDA_R_32F, lda, op_a, a_stride}, {b, CUDA_R_32F, ldb, op_b, b_stride},
                 {c, CUDA_R_32F, ldc, CUBLAS_OP_N, c_stride}, batches);
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k,
                           const float*, const float* a, int lda, const float* b, int ldb, const float*, float* c,
                           int ldc) {
  return product(handle, m, n, k, {a, CUDA_R_32F, lda, op_a}, {b, CUDA_R_32F, ldb, op_b}, {c, CUDA_R_32F, ldc});
}

cublasStatus_t cublasSgemv(cublasHandle_t handle, cublasOperation_t op, int m, int n, const float*, const float* a,
                           int lda, const float* x, int x_stride, const float*, float* y, int y_stride) {
  if (op != CUBLAS_OP_N) std::swap(m, n);
  return product(handle, m, 1, n, {a, CUDA_R_32F, lda, op}, {x, CUDA_R_32F, x_stride, CUBLAS_OP_T},
                 {y, CUDA_R_32F, y_stride, CUBLAS_OP_T});
}

cublasStatus_t cublasDdot(cublasHandle_t handle, int n, const double* x, int x_stride, const double* y, int y_stride,
                          double* result) {
  return product(handle, 1, 1, n, {x, CUDA_R_64F, x_stride}, {y, CUDA_R_64F, y_stride, CUBLAS_OP_T},
                 {result, CUDA_R_64F, 1});
}

}  // extern "C"

}  // namespace stand_in
