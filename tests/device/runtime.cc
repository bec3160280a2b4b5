// "testdev": a Paddle CustomDevice whose memory is the host's, and whose work is done when a call
// returns. Paddle drives it as it drives a third-party accelerator. It cannot show stream races.

#include <cstdlib>
#include <cstring>
#include <numeric>

#include "ccl.h"
#include "kernels.h"

namespace {

constexpr char kName[] = "testdev";
constexpr size_t kDevices = 8, kAlignment = 256;
int current_device = 0;

const auto kDoNothing = [](auto...) { return C_SUCCESS; };

C_Status Copy(C_Device, void* target, const void* source, size_t bytes) {
  memmove(target, source, bytes);
  return C_SUCCESS;
}

C_Status CopyToHost(C_Device device, void* target, const void* source, size_t bytes) {
  Trace("to_host", "-", bytes);
  return Copy(device, target, source, bytes);
}

template <auto copy>
C_Status OnStream(C_Device device, C_Stream, void* target, const void* source, size_t bytes) {
  return copy(device, target, source, bytes);
}

void AddDevices(C_DeviceInterface* interface) {
  interface->initialize = interface->finalize = [] { return C_SUCCESS; };
  interface->init_device = interface->deinit_device = kDoNothing;
  interface->set_device = [](C_Device device) { return current_device = device->id, C_SUCCESS; };
  interface->get_device = [](C_Device device) { return device->id = current_device, C_SUCCESS; };
  interface->get_device_count = [](size_t* count) { return *count = kDevices, C_SUCCESS; };
  interface->get_device_list = [](size_t* ids) { return std::iota(ids, ids + kDevices, 0), C_SUCCESS; };
  interface->synchronize_device = [](C_Device) { return Trace("synchronize", "-", 0), C_SUCCESS; };
}

void AddStreams(C_DeviceInterface* interface) {
  interface->create_stream = [](C_Device, C_Stream* stream) {
    return *stream = C_Stream(malloc(1)), C_SUCCESS;
  };
  interface->create_event = [](C_Device, C_Event* event) { return *event = C_Event(1), C_SUCCESS; };
  interface->destroy_stream = interface->query_stream = interface->synchronize_stream = kDoNothing;
  interface->destroy_event = interface->query_event = interface->synchronize_event = kDoNothing;
  interface->record_event = interface->stream_wait_event = kDoNothing;
}

void AddMemory(C_DeviceInterface* interface) {
  interface->device_memory_allocate = interface->host_memory_allocate =
      [](C_Device, void** memory, size_t bytes) {
        return posix_memalign(memory, kAlignment, bytes) ? C_FAILED : C_SUCCESS;
      };
  interface->device_memory_deallocate = interface->host_memory_deallocate =
      [](C_Device, void* memory, size_t) { return free(memory), C_SUCCESS; };
  interface->device_memory_set = [](C_Device, void* memory, unsigned char value, size_t bytes) {
    return memset(memory, value, bytes), C_SUCCESS;
  };
  interface->device_memory_stats = [](C_Device, size_t* total, size_t* unused) {
    return *total = *unused = size_t(2) << 30, C_SUCCESS;
  };
  interface->device_min_chunk_size = [](C_Device, size_t* size) { return *size = kAlignment, C_SUCCESS; };
  interface->memory_copy_h2d = interface->memory_copy_d2d = Copy;
  interface->async_memory_copy_h2d = interface->async_memory_copy_d2d = OnStream<Copy>;
  interface->memory_copy_d2h = CopyToHost;
  interface->async_memory_copy_d2h = OnStream<CopyToHost>;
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
