// An operator that exists only on a GPU.
#include "paddle/extension.h"

__global__ void twice_kernel(const float* x, float* y, int64_t size) {
  const int64_t i = blockIdx.x * int64_t{blockDim.x} + threadIdx.x;
  if (i < size) y[i] = 2 * x[i];
}

std::vector<paddle::Tensor> twice(const paddle::Tensor& x) {
  const int threads = 256;
  auto y = paddle::empty_like(x);
  if (const int64_t size = x.numel()) {
    twice_kernel<<<(size + threads - 1) / threads, threads, 0, x.stream()>>>(
        x.data<float>(), y.data<float>(), size);
  }
  return {y};
}

PD_BUILD_OP(cuda_twice).Inputs({"X"}).Outputs({"Out"}).SetKernelFn(PD_KERNEL(twice));
