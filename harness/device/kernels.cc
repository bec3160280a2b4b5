// The test device's kernels: Paddle's CPU kernels, and a few of our own.

#include "kernels.h"

#include <algorithm>
#include <cstring>

#include "paddle/phi/common/place.h"
#include "paddle/phi/common/scalar.h"
#include "paddle/phi/core/dense_tensor.h"
#include "paddle/phi/core/device_context.h"
#include "paddle/phi/core/kernel_factory.h"
#include "second_stream.h"

namespace {

using Tensors = std::vector<const phi::DenseTensor*>;

// The CPU build cannot add bf16, which accumulating such gradients needs. Equal shapes only.
void AddBfloat16(const phi::DeviceContext& context, const phi::DenseTensor& left,
                 const phi::DenseTensor& right, phi::DenseTensor* sum) {
  using Value = phi::dtype::bfloat16;
  if (left.dims() != right.dims()) abort();
  const Value *first = left.data<Value>(), *second = right.data<Value>();
  std::transform(first, first + left.numel(), second, context.Alloc<Value>(sum), std::plus<>());
}

void RegisterBfloat16Add() {
  auto& variants = phi::KernelFactory::Instance().kernels()["add"];
  auto key = [](phi::DataType dtype) {
    return phi::KernelKey(phi::Backend::CPU, phi::DataLayout::ALL_LAYOUT, dtype);
  };
  phi::Kernel kernel(nullptr, reinterpret_cast<void*>(AddBfloat16));
  *kernel.mutable_args_def() = variants.at(key(phi::DataType::FLOAT32)).args_def();
  for (auto& input : kernel.mutable_args_def()->input_defs()) input.dtype = phi::DataType::BFLOAT16;
  kernel.mutable_args_def()->output_defs()[0].dtype = phi::DataType::BFLOAT16;
  variants.emplace(key(phi::DataType::BFLOAT16), kernel);
}

// Calls `copy(number, offset in that part, offset in the whole, bytes)` for each run of a concat.
template <class Copy>
void EachRun(const Tensors& parts, const phi::Scalar& axis, Copy copy) {
  auto shape = parts[0]->dims();
  size_t rows = 1, whole = 0;
  for (int at = 0; at < (axis.to<int>() + shape.size()) % shape.size(); at++) rows *= shape[at];
  for (size_t row = 0; row < rows; row++) {
    for (size_t number = 0; number < parts.size(); number++) {
      size_t bytes = phi::product(parts[number]->dims()) * phi::SizeOf(parts[number]->dtype()) / rows;
      if (bytes) copy(number, row * bytes, whole, bytes);
      whole += bytes;
    }
  }
}

void Concat(const phi::DeviceContext& context, const Tensors& parts, const phi::Scalar& axis,
            phi::DenseTensor* joined) {
  char* target = static_cast<char*>(context.Alloc(joined, parts[0]->dtype()));
  EachRun(parts, axis, [&](size_t number, size_t in_part, size_t in_whole, size_t bytes) {
    memcpy(target + in_whole, static_cast<const char*>(parts[number]->data()) + in_part, bytes);
  });
}

void ConcatGrad(const phi::DeviceContext& context, const Tensors& parts,
                const phi::DenseTensor& joined, const phi::Scalar& axis,
                std::vector<phi::DenseTensor*> gradients) {
  for (auto* gradient : gradients) {
    if (gradient) context.Alloc(gradient, joined.dtype());
  }
  const char* source = static_cast<const char*>(joined.data());
  EachRun(parts, axis, [&](size_t number, size_t in_part, size_t in_whole, size_t bytes) {
    if (!gradients[number]) return;
    memcpy(static_cast<char*>(gradients[number]->data()) + in_part, source + in_whole, bytes);
  });
}

// Paddle's versions copy row by row, and on a custom device each copy starts a thread.
void* OwnKernel(const std::string& name) {
  if (name == "concat") return reinterpret_cast<void*>(Concat);
  return name == "concat_grad" ? reinterpret_cast<void*>(ConcatGrad) : nullptr;
}

// Registers each CPU kernel for this device too. Without that, Paddle would run each op on a copy
// in host memory, and an in-place op on a view would be lost. The kernels get a CustomContext
// where they expect a CPUContext, which works only in the Paddle versions that the tests pin.
void BorrowCpuKernels(const char* device) {
  size_t type = phi::CustomRegisteredDeviceMap::Instance().GetOrRegisterGlobalDeviceTypeId(device);
  auto backend = phi::Backend(size_t(phi::Backend::NUM_BACKENDS) + type);
  auto move_here = [&](auto& arguments) {
    for (auto& argument : arguments) {
      if (argument.backend == phi::Backend::CPU) argument.backend = backend;
    }
  };
  for (auto& [name, variants] : phi::KernelFactory::Instance().kernels()) {
    for (auto [key, kernel] : phi::KernelKeyMap(variants)) {
      if (key.backend() != phi::Backend::CPU) continue;
      void* function = OwnKernel(name) ? OwnKernel(name) : kernel.GetVariadicKernelFn<void*>();
      if (function && key.layout() != phi::DataLayout::ONEDNN) {
        phi::Kernel borrowed = kernel;
        kernel = phi::Kernel([borrowed](auto* context) { borrowed(context); },
                             StreamAware(name, key, borrowed, function));
        *kernel.mutable_args_def() = borrowed.args_def();
      }
      move_here(kernel.mutable_args_def()->input_defs());
      move_here(kernel.mutable_args_def()->output_defs());
      variants.emplace(phi::KernelKey(backend, key.layout(), key.dtype()), kernel);
    }
  }
}

}  // namespace

void RegisterKernels(const char* device) {
  RegisterBfloat16Add();
  BorrowCpuKernels(device);
}
