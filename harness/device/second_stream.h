// What becomes of a Paddle op off the default stream.
//
// On a GPU, Paddle's handles for cuBLAS and Eigen stay on the default stream, so an op that uses
// either races with its own inputs. Here the few ops that are known to use neither are queued, and
// run late. Any other op fails, a matmul above all.
#pragma once

#include <string>

#include "paddle/phi/core/kernel_factory.h"

// The function that the test device calls in place of `function`, which is `kernel`'s own.
void* StreamAware(const std::string& name, const phi::KernelKey& key, const phi::Kernel& kernel, void* function);
