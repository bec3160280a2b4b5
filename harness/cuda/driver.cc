// A stand-in for NVIDIA's libcuda.so.1, which runs the host build of our kernels. Our compile
// and launch code runs on it as it does on a GPU. The names and signatures are those of cuda.h.
// The build puts host.h and the CUDA source before this file.

#include <dlfcn.h>

#include <memory>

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

void RunGrid(void* queued) {
  std::unique_ptr<Grid> grid(static_cast<Grid*>(queued));
  launched = grid->function;
  warp::kernel = [](const void* launch) { launched(*static_cast<const Launch*>(launch)); };
  warp::argument = &grid->argument;
  static_assert(THREADS == warp::BLOCK);
  for (blockIdx.x = 0; blockIdx.x < grid->blocks; blockIdx.x++) warp::run_block();
}

}  // namespace

extern "C" {

Result cuGetErrorName(int error, const char** name) {
  return *name = error == NOT_FOUND ? "CUDA_ERROR_NOT_FOUND" : "CUDA_ERROR_UNKNOWN", SUCCESS;
}

// NVRTC asks any driver that it finds for this, to use its cache.
Result cuGetExportTable(const void**, const void*) { return NOT_FOUND; }
Result cuInit(unsigned) { return SUCCESS; }
Result cuDriverGetVersion(int* version) { return *version = 12090, SUCCESS; }
Result cuDeviceGet(int* device, int ordinal) { return *device = ordinal, SUCCESS; }
Result cuDevicePrimaryCtxRetain(void** context, int) { return *context = &primary_context, SUCCESS; }

Result cuDeviceGetAttribute(int* value, int attribute, int) {
  *value = attribute == CAPABILITY_MAJOR ? 8 : 0;
  return attribute == CAPABILITY_MAJOR || attribute == CAPABILITY_MINOR ? SUCCESS : INVALID_VALUE;
}

Result cuCtxPushCurrent_v2(void* context) {
  return context == &primary_context ? (pushed_contexts++, SUCCESS) : INVALID_CONTEXT;
}

Result cuCtxPopCurrent_v2(void** context) {
  *context = &primary_context;
  return pushed_contexts ? (pushed_contexts--, SUCCESS) : INVALID_CONTEXT;
}

Result cuModuleLoadData(void** module, const char* image) {
  if (!pushed_contexts) return INVALID_CONTEXT;
  Dl_info self;
  dladdr((void*)&RunGrid, &self);
  *module = dlopen(self.dli_fname, RTLD_NOW);
  return memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : SUCCESS;
}

Result cuModuleGetFunction(void** function, void* module, const char* name) {
  return (*function = dlsym(module, name)) ? SUCCESS : NOT_FOUND;
}

Result cuLaunchKernel(void* function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                      unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                      void* stream, void** arguments, void** extra) {
  if (!pushed_contexts) return INVALID_CONTEXT;
  bool is_flat = grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1;
  if (!is_flat || !blocks || threads != THREADS || shared_bytes || extra) return INVALID_VALUE;
  last_stream = (long long)stream;
  auto grid = new Grid{reinterpret_cast<void (*)(Launch)>(function), blocks};
  memcpy(&grid->argument, arguments[0], sizeof(Launch));
  enqueue(stream, RunGrid, grid);
  return SUCCESS;
}

void use_streams(decltype(enqueue) function) { enqueue = function; }

long long stream_of_last_launch() { return last_stream; }

}  // extern "C"
