// The test device's memory, which is the host's.
#pragma once

#include <cstdint>

#include "paddle/phi/backends/custom/custom_context.h"
#include "paddle/phi/backends/device_ext.h"

void AddMemory(C_DeviceInterface* interface);

// From now on, each tensor that a kernel allocates starts as NaN.
void PoisonNewTensors(const phi::CustomContext& context);
