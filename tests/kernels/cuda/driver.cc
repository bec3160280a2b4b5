// A stand-in for NVIDIA's libcuda.so.1, which runs the host build of our kernels. NVIDIA's real
// Python bindings load it, so our compile and launch code runs as it does on a GPU.
// The build puts host.h and the CUDA source before this file.

#include <dlfcn.h>

#include <map>
#include <memory>
#include <string>

namespace {

enum Result { SUCCESS = 0, INVALID_VALUE = 1, INVALID_IMAGE = 200, INVALID_CONTEXT = 201, NOT_FOUND = 500 };
constexpr int CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76;
int primary_context;
thread_local int pushed_contexts = 0;
void (*launched)(Launch);
long long last_stream = -1;
// A launch runs at once, unless the test device's streams are given.
void (*enqueue)(void*, void (*)(void*), void*) = [](void*, auto run, void* grid) { run(grid); };

struct Grid {
  void (*function)(Launch);
  unsigned blocks;
  Launch argument;
};

void Run(void* queued) {
  std::unique_ptr<Grid> grid(static_cast<Grid*>(queued));
  launched = grid->function;
  warp::kernel = [](const void* launch) { launched(*static_cast<const Launch*>(launch)); };
  warp::argument = &grid->argument;
  for (blockIdx.x = 0; blockIdx.x < grid->blocks; blockIdx.x++) {
    for (unsigned first = 0; first < THREADS; first += warp::SIZE) warp::run(first);
  }
}

Result Init(unsigned) { return SUCCESS; }
Result DriverGetVersion(int* version) { return *version = 12090, SUCCESS; }
Result DeviceGet(int* device, int ordinal) { return *device = ordinal, SUCCESS; }
Result PrimaryContextRetain(void** context, int) { return *context = &primary_context, SUCCESS; }

Result DeviceGetAttribute(int* value, int attribute, int) {
  *value = attribute == CAPABILITY_MAJOR ? 8 : 0;
  return attribute == CAPABILITY_MAJOR || attribute == CAPABILITY_MINOR ? SUCCESS : INVALID_VALUE;
}

Result ContextPush(void* context) {
  return context == &primary_context ? (pushed_contexts++, SUCCESS) : INVALID_CONTEXT;
}

Result ContextPop(void** context) {
  *context = &primary_context;
  return pushed_contexts ? (pushed_contexts--, SUCCESS) : INVALID_CONTEXT;
}

Result ModuleLoadData(void** module, const char* image) {
  if (!pushed_contexts) return INVALID_CONTEXT;
  Dl_info self;
  dladdr((void*)&Init, &self);
  *module = dlopen(self.dli_fname, RTLD_NOW);
  return memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : SUCCESS;
}

Result ModuleGetFunction(void** function, void* module, const char* name) {
  return (*function = dlsym(module, name)) ? SUCCESS : NOT_FOUND;
}

Result LaunchKernel(void* function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                    unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                    void* stream, void** arguments, void** extra) {
  if (!pushed_contexts) return INVALID_CONTEXT;
  bool is_flat = grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1;
  if (!is_flat || !blocks || threads != THREADS || shared_bytes || extra) return INVALID_VALUE;
  last_stream = (long long)stream;
  auto grid = new Grid{reinterpret_cast<void (*)(Launch)>(function), blocks};
  memcpy(&grid->argument, arguments[0], sizeof(Launch));
  enqueue(stream, Run, grid);
  return SUCCESS;
}

}  // namespace

extern "C" void use_streams(decltype(enqueue) function) { enqueue = function; }

extern "C" long long stream_of_last_launch() { return last_stream; }

extern "C" int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int*) {
  static const std::map<std::string, void*> functions = {
      {"cuInit", (void*)Init},
      {"cuDriverGetVersion", (void*)DriverGetVersion},
      {"cuDeviceGet", (void*)DeviceGet},
      {"cuDeviceGetAttribute", (void*)DeviceGetAttribute},
      {"cuDevicePrimaryCtxRetain", (void*)PrimaryContextRetain},
      {"cuCtxPushCurrent", (void*)ContextPush},
      {"cuCtxPopCurrent", (void*)ContextPop},
      {"cuModuleLoadData", (void*)ModuleLoadData},
      {"cuModuleGetFunction", (void*)ModuleGetFunction},
      {"cuLaunchKernel", (void*)LaunchKernel},
  };
  auto found = functions.find(name);
  *function = found == functions.end() ? nullptr : found->second;
  return SUCCESS;
}
