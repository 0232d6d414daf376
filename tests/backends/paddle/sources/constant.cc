// Returns FROM_HEADER + FROM_FLAG, which shows the build that was loaded. Tests write value.h.
#include "value.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"

std::vector<paddle::Tensor> constant(const paddle::Tensor& x) {
  return {paddle::experimental::full(x.shape(), FROM_HEADER + FROM_FLAG, x.dtype(), x.place())};
}

PD_BUILD_OP(built_constant).Inputs({"X"}).Outputs({"Out"}).SetKernelFn(PD_KERNEL(constant));
