// Stands in for libcuda.so.1, with one card whose memory is the host's and whose kernels do nothing. CARD is its
// compute capability, and POOLS whether it has memory pools. test_cuda_stand_in.py adds each other function as one that
// succeeds.
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <string>

namespace {

constexpr int not_supported = 801;  // CUresult

int setting(const char* name) { return std::stoi(std::getenv(name)); }

template <typename Value>
int give(Value* place, Value value) {
  *place = value;
  return 0;
}

int copy(void* to, const void* from, std::size_t size) {
  std::memcpy(to, from, size);
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, *-no-malloc)
extern "C" {

int cuDriverGetVersion(int* version) { return give(version, setting("DRIVER")); }
int cuDeviceGetCount(int* count) { return give(count, 1); }
int cuGetErrorString(int /*status*/, const char** words) { return give(words, "operation not supported"); }

int cuDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  if (attribute == 75 || attribute == 76)
    return give(value, attribute == 75 ? setting("CARD") / 10 : setting("CARD") % 10);
  if (attribute == 102) return give(value, 0);  // it cannot reserve addresses
  return give(value, attribute == 115 ? setting("POOLS") : attribute == 16 ? 100 : 1 << 20);
}

int cuMemAlloc_v2(void** memory, std::size_t size) {
  std::cout << "allocate" << std::endl;  // NOLINT(performance-avoid-endl)
  return give(memory, std::memset(std::aligned_alloc(256, (size + 255) / 256 * 256), 0, size));
}

int cuMemGetInfo_v2(std::size_t* free, std::size_t* total) { return give(free, *total = std::size_t{1} << 30); }

int cuMemAllocHost_v2(void** memory, std::size_t size) { return give(memory, std::malloc(size)); }
int cuMemPoolCreate() { return setting("POOLS") != 0 ? 0 : not_supported; }

int cuMemAllocFromPoolAsync(void** memory, std::size_t size) {
  return setting("POOLS") != 0 ? cuMemAlloc_v2(memory, size) : not_supported;
}

int cuMemcpyHtoDAsync_v2(void* to, const void* from, std::size_t size) { return copy(to, from, size); }
int cuMemcpyDtoHAsync_v2(void* to, const void* from, std::size_t size) { return copy(to, from, size); }
int cuMemcpyDtoDAsync_v2(void* to, const void* from, std::size_t size) { return copy(to, from, size); }

int cuCtxSynchronize() {
  std::cout << "every capture has ended" << std::endl;  // NOLINT(performance-avoid-endl)
  return 0;
}
}
// NOLINTEND(readability-identifier-naming, *-no-malloc)
