#pragma once

void RegisterKernels(const char* device);
