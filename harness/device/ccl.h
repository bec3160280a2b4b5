// The test device's collective library, over Unix sockets between the ranks.
#pragma once

#include <cstdint>

#include "paddle/phi/backends/device_ext.h"

void AddCollectives(C_DeviceInterface* interface);

// Appends "<call> <dtype> <bytes>" to this rank's file in TESTDEV_TRACE, if that is set.
void Trace(const char* call, const char* dtype, size_t bytes);
