// Stands in for libamdhip64, with AMD's own header. Memory is the host's, and a module is the path of a library that
// compile.py has made of a kernel.
#include <dlfcn.h>
#include <hip/hip_runtime_api.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <mutex>

namespace {

constexpr std::array cards{"gfx942:sramecc+:xnack-", "gfx1100", "gfx908"};
thread_local int chosen = 0;

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name, readability-identifier-naming)
const char* hipGetErrorString(hipError_t /*status*/) { return "refused by the stand-in"; }
hipError_t hipGetDeviceCount(int* count) { return *count = cards.size(), hipSuccess; }
hipError_t hipGetDevice(int* ordinal) { return *ordinal = chosen, hipSuccess; }
hipError_t hipSetDevice(int ordinal) { return chosen = ordinal, hipSuccess; }

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int ordinal) {
  *properties = {};
  std::strcpy(properties->name, "stand-in");
  std::strcpy(properties->gcnArchName, cards.at(ordinal));
  properties->multiProcessorCount = 304;
  properties->l2CacheSize = 4 << 20;
  return hipSuccess;
}

hipError_t hipMalloc(void** memory, size_t size) {
  return size < 1 << 30 && posix_memalign(memory, 256, size) == 0 ? hipSuccess : hipErrorOutOfMemory;
}
hipError_t hipFree(void* memory) { return std::free(memory), hipSuccess; }
hipError_t hipMallocAsync(void** memory, size_t size, hipStream_t /*stream*/) { return hipMalloc(memory, size); }
hipError_t hipFreeAsync(void* memory, hipStream_t /*stream*/) { return hipFree(memory); }

hipError_t hipMemcpyAsync(void* to, const void* from, size_t size, hipMemcpyKind kind, hipStream_t /*stream*/) {
  std::memcpy(to, from, size);
  return kind == hipMemcpyDefault ? hipSuccess : hipErrorInvalidValue;
}
hipError_t hipStreamSynchronize(hipStream_t /*stream*/) { return hipSuccess; }
hipError_t hipStreamIsCapturing(hipStream_t /*stream*/, hipStreamCaptureStatus* status) {
  return *status = hipStreamCaptureStatusNone, hipSuccess;
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* path) {
  *module = static_cast<hipModule_t>(dlopen(static_cast<const char*>(path), RTLD_NOW));
  return *module != nullptr ? hipSuccess : hipErrorInvalidImage;
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  *function = static_cast<hipFunction_t>(dlsym(module, "run_grid"));
  return dlsym(module, name) != nullptr ? hipSuccess : hipErrorNotFound;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z, unsigned threads,
                                 unsigned /*height*/, unsigned /*depth*/, unsigned /*shared*/, hipStream_t /*stream*/,
                                 void** arguments, void** /*extra*/) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  reinterpret_cast<void (*)(unsigned, unsigned, unsigned, unsigned, void**)>(function)(x, y, z, threads, arguments);
  return hipSuccess;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name, readability-identifier-naming)
