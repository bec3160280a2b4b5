#include "memory.h"

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <string>

#include "ccl.h"
#include "paddle/phi/backends/device_base.h"
#include "streams.h"

// Paddle 2.6 exports this class, but does not ship its header.
namespace paddle::memory::allocation {
struct AllocatorFacade {
  static AllocatorFacade& Instance();
  const std::shared_ptr<phi::Allocator>& GetAllocator(const phi::Place& place, void* stream);
};
}  // namespace paddle::memory::allocation

namespace {

constexpr size_t kAlignment = 256;
constexpr int kNanByte = 0xff;  // In fp16, bf16 and fp32 alike.
bool has_a_pool_for_each_stream = false;
constexpr size_t kUsualCapacity = size_t(80) << 30;
size_t capacity = kUsualCapacity;
bool tells_its_capacity = true;
std::atomic<size_t> taken = 0;  // By Paddle's allocator, also for what it only caches.

size_t Available() { return capacity > taken ? capacity - taken : 0; }

C_Status Allocate(C_Device, void** memory, size_t bytes) {
  if (posix_memalign(memory, kAlignment, bytes)) return C_FAILED;
  return memset(*memory, kNanByte, bytes), C_SUCCESS;
}

C_Status Free(C_Device, void* memory, size_t) { return free(memory), C_SUCCESS; }

// Paddle's caching allocator hands freed memory out again at once, even if queued work still uses
// it. That is safe within one stream only.
struct Poisoning : phi::Allocator {
  const phi::CustomContext& context;
  phi::Allocator& shared_pool;

  explicit Poisoning(const phi::CustomContext& context)
      : context(context), shared_pool(const_cast<phi::Allocator&>(context.GetAllocator())) {}

  AllocationPtr Allocate(size_t bytes) override {
    auto stream = static_cast<C_Stream>(context.stream());
    auto& pools = paddle::memory::allocation::AllocatorFacade::Instance();
    bool is_shared = IsDefault(stream) || !has_a_pool_for_each_stream;
    auto memory = (is_shared ? shared_pool : *pools.GetAllocator(context.GetPlace(), stream)).Allocate(bytes);
    Enqueue(stream, [start = memory->ptr(), bytes] { memset(start, kNanByte, bytes); });
    return memory;
  }
};

C_Status Copy(C_Device, void* target, const void* source, size_t bytes) {
  return memmove(target, source, bytes), C_SUCCESS;
}

C_Status CopyToHost(C_Device device, void* target, const void* source, size_t bytes) {
  Trace("to_host", "-", bytes);
  return Copy(device, target, source, bytes);
}

// As with CUDA and pageable memory, the host's side of a copy is done when the call returns.
void AddCopiesOnStreams(C_DeviceInterface* interface) {
  interface->async_memory_copy_d2d = [](C_Device, C_Stream stream, void* target, const void* source, size_t bytes) {
    return Enqueue(stream, [=] { memmove(target, source, bytes); }), C_SUCCESS;
  };
  interface->async_memory_copy_h2d = [](C_Device device, C_Stream stream, void* target, const void* source, size_t bytes) {
    if (IsDefault(stream)) return Copy(device, target, source, bytes);
    std::string staged(static_cast<const char*>(source), bytes);
    return Enqueue(stream, [=] { memcpy(target, staged.data(), bytes); }), C_SUCCESS;
  };
  interface->async_memory_copy_d2h = [](C_Device device, C_Stream stream, void* target, const void* source, size_t bytes) {
    return Finish(stream), CopyToHost(device, target, source, bytes);
  };
}

}  // namespace

void PoisonNewTensors(const phi::CustomContext& context) {
  if (!dynamic_cast<const Poisoning*>(&context.GetAllocator())) {
    const_cast<phi::CustomContext&>(context).SetAllocator(new Poisoning(context));
  }
}

void AddMemory(C_DeviceInterface* interface) {
  interface->host_memory_allocate = Allocate;
  interface->host_memory_deallocate = Free;
  interface->device_memory_allocate = [](C_Device device, void** memory, size_t bytes) {
    // As on a GPU, Paddle then frees what it has cached, tries again, and raises MemoryError.
    if (bytes > Available()) return *memory = nullptr, C_SUCCESS;
    return taken += bytes, Allocate(device, memory, bytes);
  };
  interface->device_memory_deallocate = [](C_Device device, void* memory, size_t bytes) {
    return taken -= bytes, Free(device, memory, bytes);
  };
  interface->device_memory_set = [](C_Device, void* memory, unsigned char value, size_t bytes) {
    return memset(memory, value, bytes), C_SUCCESS;
  };
  interface->device_memory_stats = [](C_Device, size_t* total, size_t* unused) {
    return *total = capacity, *unused = Available(), C_SUCCESS;
  };
#if __has_include("paddle/phi/core/memory/stats.h")  // Paddle 3
  interface->get_device_properties = [](C_Device, void* properties) {
    size_t total = capacity + capacity / 31;  // With what a driver would hold.
    static_cast<phi::DeviceProp*>(properties)->totalGlobalMem = tells_its_capacity ? total : 0;
    return C_SUCCESS;
  };
#endif
  interface->device_min_chunk_size = [](C_Device, size_t* size) { return *size = kAlignment, C_SUCCESS; };
  interface->memory_copy_h2d = interface->memory_copy_d2d = Copy;
  interface->memory_copy_d2h = CopyToHost;
  AddCopiesOnStreams(interface);
}

// Paddle 3 has such pools on a GPU, and Paddle 2.6 has not.
extern "C" void testdev_use_a_pool_for_each_stream(bool is_on) { has_a_pool_for_each_stream = is_on; }

// 0 stands for the usual capacity.
extern "C" void testdev_set_capacity(size_t bytes) { capacity = bytes ? bytes : kUsualCapacity; }

extern "C" void testdev_tell_capacity(bool is_on) { tells_its_capacity = is_on; }
