// "testdev": a Paddle CustomDevice on the host's memory, which Paddle drives as it drives a
// third-party accelerator. It is asynchronous where a GPU is: see streams.h.

#include <numeric>

#include "ccl.h"
#include "kernels.h"
#include "memory.h"
#include "streams.h"

namespace {

constexpr char kName[] = "testdev";
constexpr size_t kDevices = 8;
int current_device = 0;

void AddDevices(C_DeviceInterface* interface) {
  interface->initialize = interface->finalize = [] { return C_SUCCESS; };
  interface->init_device = interface->deinit_device = [](C_Device) { return C_SUCCESS; };
  interface->set_device = [](C_Device device) { return current_device = device->id, C_SUCCESS; };
  interface->get_device = [](C_Device device) { return device->id = current_device, C_SUCCESS; };
  interface->get_device_count = [](size_t* count) { return *count = kDevices, C_SUCCESS; };
  interface->get_device_list = [](size_t* ids) { return std::iota(ids, ids + kDevices, 0), C_SUCCESS; };
  interface->synchronize_device = [](C_Device) {
    Trace("synchronize", "-", 0);
    return FinishAllStreams(), C_SUCCESS;
  };
}

}  // namespace

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>(kName);
  params->sub_device_type = const_cast<char*>("v1");
  *params->interface = C_DeviceInterface{};
  params->interface->size = sizeof(C_DeviceInterface);
  RegisterKernels(kName);
  AddDevices(params->interface);
  AddStreams(params->interface);
  AddMemory(params->interface);
  AddCollectives(params->interface);
}
