// The test device's streams. The first one of each device runs its work at once. Every other one
// runs its work as late as it may: when the host or the first stream waits for it.
#pragma once

#include <cstdint>
#include <functional>

#include "paddle/phi/backends/device_ext.h"

using Work = std::function<void()>;

void AddStreams(C_DeviceInterface* interface);

bool IsDefault(C_Stream stream);

void Enqueue(C_Stream stream, Work work);

// Collectives also run in the order in which they were issued, whatever their streams. A GPU does
// the same with CUDA_DEVICE_MAX_CONNECTIONS=1.
void EnqueueCollective(C_Stream stream, Work work);

void Finish(C_Stream stream);
void FinishAllStreams();
