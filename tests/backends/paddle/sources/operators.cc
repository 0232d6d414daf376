// x * x in several operators: two are right, and each of the others has one fault.
#include "paddle/phi/api/ext/dispatch.h"
#include "paddle/phi/api/ext/op_meta_info.h"
#include "paddle/phi/api/include/api.h"

using paddle::DataType;
using paddle::Tensor;
using Shape = std::vector<int64_t>;
using Tensors = std::vector<Tensor>;

template <bool float32_only>
Tensor product(const Tensor& a, const Tensor& b, double factor) {
  PD_CHECK(!float32_only || a.dtype() == DataType::FLOAT32, "float32 only");
  Tensor out = paddle::experimental::empty(a.shape(), a.dtype(), a.place());
  PD_DISPATCH_FLOATING_TYPES(a.dtype(), "product", ([&] {
    for (int64_t k = 0; k < a.numel(); ++k) {
      out.data<data_t>()[k] = a.data<data_t>()[k] * b.data<data_t>()[k] * data_t(factor);
    }
  }));
  return out;
}

template <bool float32_only>
Tensors forward(const Tensor& x) {
  return {product<float32_only>(x, x, 1)};
}

template <bool float32_only, int percent>
Tensors backward(const Tensor& x, const Tensor& dout) {
  return {product<float32_only>(x, dout, 2 * percent / 100.0)};
}

std::vector<Shape> same_shape(const Shape& x) { return {x}; }
std::vector<Shape> transposed_shape(const Shape& x) { return {{x[1], x[0]}}; }
// Right for any known shape; an unknown row count becomes 1.
std::vector<Shape> known_shape(const Shape& x) { return {{std::abs(x[0]), x[1]}}; }
std::vector<DataType> same_dtype(DataType x) { return {x}; }
std::vector<DataType> always_float32(DataType) { return {DataType::FLOAT32}; }

#define SQUARE(name, float32_only, percent, shape, dtype)                          \
  Tensors name##_forward(const Tensor& x) { return forward<float32_only>(x); }     \
  Tensors name##_backward(const Tensor& x, const Tensor& dout) {                   \
    return backward<float32_only, percent>(x, dout);                               \
  }                                                                                \
  PD_BUILD_OP(name)                                                                \
      .Inputs({"X"})                                                               \
      .Outputs({"Out"})                                                            \
      .SetKernelFn(PD_KERNEL(name##_forward))                                      \
      .SetInferShapeFn(PD_INFER_SHAPE(shape))                                      \
      .SetInferDtypeFn(PD_INFER_DTYPE(dtype));                                     \
  PD_BUILD_GRAD_OP(name)                                                           \
      .Inputs({"X", paddle::Grad("Out")})                                          \
      .Outputs({paddle::Grad("X")})                                                \
      .SetKernelFn(PD_KERNEL(name##_backward));

SQUARE(sq_right, false, 100, same_shape, same_dtype)
SQUARE(sq_wrong_backward, false, 101, same_shape, same_dtype)
SQUARE(sq_float32, true, 100, same_shape, same_dtype)
SQUARE(sq_float32_wrong_backward, true, 101, same_shape, same_dtype)
SQUARE(sq_wrong_shape, false, 100, transposed_shape, same_dtype)
SQUARE(sq_wrong_unknown_shape, false, 100, known_shape, same_dtype)
SQUARE(sq_wrong_dtype, false, 100, same_shape, always_float32)

// A list input and an attribute.
Tensors scaled_total(const Tensors& xs, float factor) {
  Tensor total = xs[0];
  for (size_t k = 1; k < xs.size(); ++k) total = paddle::experimental::add(total, xs[k]);
  return {paddle::experimental::scale(total, factor, 0.0f, true)};
}
std::vector<Shape> first_shape(const std::vector<Shape>& xs, float) { return {xs[0]}; }
std::vector<DataType> first_dtype(const std::vector<DataType>& xs) { return {xs[0]}; }

PD_BUILD_OP(scaled_total)
    .Inputs({paddle::Vec("X")})
    .Outputs({"Out"})
    .Attrs({"factor: float"})
    .SetKernelFn(PD_KERNEL(scaled_total))
    .SetInferShapeFn(PD_INFER_SHAPE(first_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(first_dtype));
