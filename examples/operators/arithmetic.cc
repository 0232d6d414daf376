// Operators written with paddle::Tensor's own arithmetic, which runs on any place and dtype.
#include "paddle/extension.h"

using paddle::Tensor;
using Tensors = std::vector<Tensor>;

// name(x, y), with the gradients of x and y in terms of x, y and dout.
#define TENSOR_OP(name, result, dx, dy)                                          \
  Tensors name##_forward(const Tensor& x, const Tensor& y) { return {result}; }  \
  Tensors name##_backward(const Tensor& x, const Tensor& y, const Tensor& dout) { \
    return {dx, dy};                                                             \
  }                                                                              \
  PD_BUILD_OP(name)                                                              \
      .Inputs({"X", "Y"})                                                        \
      .Outputs({"Out"})                                                          \
      .SetKernelFn(PD_KERNEL(name##_forward))                                    \
      .SetInferShapeFn(PD_INFER_SHAPE(first_shape))                              \
      .SetInferDtypeFn(PD_INFER_DTYPE(first_dtype));                             \
  PD_BUILD_GRAD_OP(name)                                                         \
      .Inputs({"X", "Y", paddle::Grad("Out")})                                   \
      .Outputs({paddle::Grad("X"), paddle::Grad("Y")})                           \
      .SetKernelFn(PD_KERNEL(name##_backward));

// name(x, c), for a float attribute c.
#define SCALAR_OP(name, result, dx)                                                        \
  Tensors name##_forward(const Tensor& x, float c) { return {result}; }                    \
  Tensors name##_backward(const Tensor& x, const Tensor& dout, float c) { return {dx}; }   \
  PD_BUILD_OP(name).Inputs({"X"}).Outputs({"Out"}).Attrs({"c: float"}).SetKernelFn(        \
      PD_KERNEL(name##_forward));                                                          \
  PD_BUILD_GRAD_OP(name)                                                                   \
      .Inputs({"X", paddle::Grad("Out")})                                                  \
      .Outputs({paddle::Grad("X")})                                                        \
      .Attrs({"c: float"})                                                                 \
      .SetKernelFn(PD_KERNEL(name##_backward));

// name(x, y), with no gradient.
#define PREDICATE_OP(name, result, dtype)                                        \
  Tensors name##_forward(const Tensor& x, const Tensor& y) { return {result}; }  \
  PD_BUILD_OP(name)                                                              \
      .Inputs({"X", "Y"})                                                        \
      .Outputs({"Out"})                                                          \
      .SetKernelFn(PD_KERNEL(name##_forward))                                    \
      .SetInferShapeFn(PD_INFER_SHAPE(first_shape))                              \
      .SetInferDtypeFn(PD_INFER_DTYPE(dtype));

using Shape = std::vector<int64_t>;
using paddle::DataType;
std::vector<Shape> first_shape(const Shape& x, const Shape&) { return {x}; }
std::vector<DataType> first_dtype(DataType x, DataType) { return {x}; }
std::vector<DataType> boolean(DataType, DataType) { return {DataType::BOOL}; }

TENSOR_OP(tensor_add, x + y, dout * 1, dout * 1)
TENSOR_OP(tensor_subtract, x - y, dout * 1, -dout)
TENSOR_OP(tensor_multiply, x * y, dout * y, dout * x)
TENSOR_OP(tensor_divide, x / y, dout / y, -dout * x / (y * y))

SCALAR_OP(scalar_add, x + c, dout * 1)
SCALAR_OP(scalar_subtract, x - c, dout * 1)
SCALAR_OP(scalar_multiply, x * c, dout * c)
SCALAR_OP(scalar_divide, x / c, dout / c)

SCALAR_OP(left_add, c + x, dout * 1)
SCALAR_OP(left_subtract, c - x, -dout)
SCALAR_OP(left_multiply, c * x, c * dout)
SCALAR_OP(left_divide, c / x, -dout * c / (x * x))

PREDICATE_OP(tensor_bitwise_and, x & y, first_dtype)
PREDICATE_OP(tensor_bitwise_or, x | y, first_dtype)
PREDICATE_OP(tensor_bitwise_xor, x ^ y, first_dtype)
PREDICATE_OP(tensor_less, x < y, boolean)
PREDICATE_OP(tensor_less_equal, x <= y, boolean)
PREDICATE_OP(tensor_equal, x == y, boolean)
PREDICATE_OP(tensor_not_equal, x != y, boolean)
PREDICATE_OP(tensor_greater, x > y, boolean)
PREDICATE_OP(tensor_greater_equal, x >= y, boolean)

Tensors invert_forward(const Tensor& x) { return {~x}; }
PD_BUILD_OP(tensor_invert).Inputs({"X"}).Outputs({"Out"}).SetKernelFn(PD_KERNEL(invert_forward));
