// Stands in for an NVRTC from PyPI, which opens its builtins by name and has no RUNPATH. RELEASE is its version, such
// as 128. It compiles nothing, and prints the architecture that it is asked for.
#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <string>
#include <vector>

namespace {

int release() { return std::stoi(std::getenv("RELEASE")); }

std::vector<int> architectures() {
  if (release() < 128) return {80, 86, 89, 90};
  if (release() < 130) return {80, 86, 89, 90, 100, 101, 120};
  return {80, 86, 89, 90, 100, 103, 110, 120, 121};
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int nvrtcVersion(int* major, int* minor) {
  *major = release() / 10;
  *minor = release() % 10;
  return 0;
}

int nvrtcGetNumSupportedArchs(int* count) {
  *count = static_cast<int>(architectures().size());
  return 0;
}

int nvrtcGetSupportedArchs(int* versions) {
  std::ranges::copy(architectures(), versions);
  return 0;
}

int nvrtcCompileProgram(void* /*program*/, int /*count*/, const char* const* options) {
  std::cout << options[0] << std::endl;  // NOLINT(performance-avoid-endl)
  const std::string name =
      "libnvrtc-builtins.so." + std::to_string(release() / 10) + "." + std::to_string(release() % 10);
  return dlopen(name.c_str(), RTLD_NOW) != nullptr ? 0 : 7;  // NVRTC_ERROR_BUILTIN_OPERATION_FAILURE
}
}
// NOLINTEND(readability-identifier-naming)
